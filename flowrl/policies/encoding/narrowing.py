"""Keeps 64-bit values from wrapping around or overflowing where JAX takes them as 32 bits. It runs on the host."""

from __future__ import annotations

import functools
import logging

import gymnasium as gym
import jax
import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch
from flowrl.device_batch import DeviceBatch
from flowrl.envs.spaces import Space, leaf_spaces
from flowrl.trees import Array, Tree, Withheld, map_named_leaves

jax.tree_util.register_pytree_node(Withheld, lambda held: ((), held.reason), lambda reason, _: Withheld(reason))

logger = logging.getLogger("flowrl")

_LAST_EXACT_FLOAT32 = 2**24
_NARROW: dict[np.dtype, type[np.generic]] = {
    np.dtype(np.int64): np.int32,
    np.dtype(np.uint64): np.uint32,
    np.dtype(np.float64): np.float32,
}


def fits_32_bits(array: Array) -> bool:
    """Whether JAX keeps the values: integers exactly, and floats to float32's precision."""
    if (narrow := _NARROW.get(array.dtype)) is None or jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return True
    if array.dtype.kind == "f":
        return _as_float32(array) is not None
    return bool((array.astype(narrow) == array).all())


def input_dtype(space: Space) -> np.dtype:
    """The dtype in which a compiled policy takes one leaf of an observation, with or without JAX's 64-bit mode.

    A choice may wrap around, because the encoder subtracts a start that has wrapped around alike.
    """
    dtype = np.dtype(space.dtype)
    if dtype not in _NARROW:
        return dtype
    return np.dtype(np.float32 if isinstance(space, gym.spaces.Box) else np.int32)


class Narrowing:
    """Prepares the observations of one space, and batches that hold them, for a compiled call."""

    def __init__(self, space: Space) -> None:
        leaves = leaf_spaces(space, "obs")
        self._boxes = {path for path, leaf in leaves if isinstance(leaf, gym.spaces.Box)}
        self._has_wide_boxes = any(path in self._boxes and leaf.dtype in _NARROW for path, leaf in leaves)
        self._rounded: set[str] = set()

    def observations(self, obs: Tree) -> Tree:
        """The observations with their 64-bit Boxes as float32, which the network takes in any case."""
        return map_named_leaves(self._observation, obs, "obs") if self._has_wide_boxes else obs

    def batch(self, batch: Batch) -> Batch:
        """The same batch if all its values fit. Any other array than an observation that does not is `Withheld`."""
        if isinstance(batch, DeviceBatch):  # JAX made its values.
            return batch
        changed = False

        def narrow(is_obs: bool, path: str, leaf: Array) -> Array | Withheld:
            nonlocal changed
            if fits_32_bits(leaf) or (is_obs and path not in self._boxes):
                if not is_obs and leaf.dtype == np.float64:
                    self._warn_of_rounding(path, leaf, batch)
                return leaf
            changed = True
            return self._observation(path, leaf) if is_obs else _field(path, leaf, batch)

        narrowed = {
            name: map_named_leaves(functools.partial(narrow, name == "obs"), tree, name)
            for name, tree in batch.fields.items()
            # A replay_id has its shard in the high bits, and is not for the loss.
            if not (type(tree) is np.ndarray and tree.itemsize < 8) and name != "replay_id"
        }
        if not changed:
            return batch
        return Batch.unchecked({**batch.fields, **narrowed}, batch.policy, batch.origins, batch.blocks, batch.env_steps)

    def _warn_of_rounding(self, path: str, leaf: Array, batch: Batch) -> None:
        """Names, once, a float64 field that float32 changes by a whole unit or more, as it does timestamps."""
        if path in self._rounded or not (np.abs(leaf) > _LAST_EXACT_FLOAT32).any():
            return
        values = _without_filler(leaf, batch)
        values = values[np.isfinite(values)]
        if (np.abs(values - values.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))) >= 1).any():
            self._rounded.add(path)
            logger.warning(
                "the batch's field %r has float64 values, such as %s, that change by 1 or more in the float32 that JAX "
                "computes with; if a loss reads it, subtract an offset or scale it first, or set JAX_ENABLE_X64=1",
                path,
                _largest(values),
            )

    def _observation(self, path: str, leaf: Array) -> Array:
        if path not in self._boxes or leaf.dtype not in _NARROW:
            return leaf
        if (narrowed := _as_float32(leaf)) is None:
            raise ValueError(
                f"{path} holds the float64 value {_largest(leaf)}, which is too large for the float32 that networks "
                "take; scale it down in the env"
            )
        return narrowed


def _without_filler(leaf: Array, batch: Batch) -> Array:
    if len(leaf) != batch.length:
        return leaf
    in_use = batch.valid | batch.fields.get("stepped", False)
    return np.where(np.expand_dims(in_use, tuple(range(2, leaf.ndim))), leaf, 0)


def _field(path: str, leaf: Array, batch: Batch) -> Array | Withheld:
    if fits_32_bits(leaf := _without_filler(leaf, batch)):
        return leaf
    return Withheld(
        f"the batch's field {path!r} has {leaf.dtype} values that do not fit the {np.dtype(_NARROW[leaf.dtype])} that "
        "JAX computes with; scale or split them in the stage that adds the field, or set JAX_ENABLE_X64=1"
    )


def _as_float32(array: Array) -> NDArray[np.float32] | None:
    try:
        with np.errstate(all="ignore", over="raise"):
            return array.astype(np.float32)
    except FloatingPointError:
        return None


def _largest(array: Array) -> float:
    finite = array[np.isfinite(array)]
    return float(finite[np.abs(finite).argmax()])
