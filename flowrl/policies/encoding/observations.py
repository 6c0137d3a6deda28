"""Between an env's observations and the float32 arrays that a network takes. It runs on the device."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from flowrl.envs.spaces import SUPPORTED, Space, choice_sizes, is_supported, leaf_spaces, map_space
from flowrl.errors import ConfigError
from flowrl.policies.weights import Params
from flowrl.trees import Tree

NORMALIZED_LIMIT = 10.0
"""Normalized observations and rewards are clipped to this many standard deviations."""

MIN_IMAGE_SIDE = 16
MAX_PIXEL_VALUE = 2**16 - 1


def image_shape(space: Space) -> tuple[int, int, int] | None:
    """The height, width and channels of a Box or MultiBinary that holds an image, or None.

    An image has two sides of at least 16, channels before or after them, and perhaps a stack in front. A uint8
    Box may also have just the sides.
    """
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or (axes := _sides(space)) is None:
        return None
    height, width = (space.shape[axis] for axis in axes)
    return (height, width, math.prod(space.shape) // (height * width)) if min(height, width) >= MIN_IMAGE_SIDE else None


def pixel_divisor(space: spaces.Box | spaces.MultiBinary) -> float:
    """What an image's values are divided by before a network gets them."""
    if isinstance(space, spaces.MultiBinary) or np.dtype(space.dtype).kind == "f":
        return 1.0
    highest = float(space.high.max())
    # An integer Box without a bound holds its dtype's largest value instead, which would scale everything to 0.
    return 1.0 if highest > MAX_PIXEL_VALUE else max(1.0, highest)


def _sides(space: spaces.Box | spaces.MultiBinary) -> tuple[int, int] | None:
    rank = len(space.shape)
    if rank not in (3, 4):
        return (0, 1) if rank == 2 and space.dtype == np.uint8 else None
    first, middle, last = space.shape[-3:]
    # A square board may have more planes than squares a side, as 48 x 19 x 19 does.
    channels_first = first != middle if middle in (first, last) else first < last
    return (rank - 2, rank - 1) if channels_first else (rank - 3, rank - 2)


class ObservationEncoder:
    """Encodes each leaf of an observation, and keeps the Dicts and Tuples around them.

    A Discrete becomes one-hot, a MultiDiscrete its one-hots in a row, and an image [height, width, channels],
    divided by its bound if it was integers of up to 16 bits. Other Boxes keep their shape, and are the leaves that
    can be normalized.

    Attributes:
        encoded_space: What the network is made for.
        normalizable: The shapes of the leaves that can be normalized, by path: `obs`, or `obs/key`.
    """

    def __init__(self, space: Space) -> None:
        leaves = leaf_spaces(space, "obs")
        if not leaves or not is_supported(space):
            raise ConfigError(
                f"observations must be {SUPPORTED}, but the env has {space}; "
                "convert them with gymnasium.wrappers.TransformObservation"
            )
        self.space = space
        self.encoded_space = _encoded_space(space)
        self.normalizable: dict[str, tuple[int, ...]] = {
            path: leaf.shape for path, leaf in leaves if isinstance(leaf, spaces.Box) and image_shape(leaf) is None
        }
        paths = iter(leaves)
        self._paths = map_space(lambda _: next(paths)[0], space)

    def encode(self, obs: Tree, scales: Params | None = None) -> Tree:
        """Takes observations with any leading axes. `scales` holds `<path>_mean` and `<path>_scale` for some."""

        def encode_leaf(space: Space, leaf: Tree, path: str) -> jax.Array:
            if isinstance(space, spaces.Box | spaces.MultiBinary) and (shape := image_shape(space)):
                return _encode_image(space, leaf, shape)
            if not isinstance(space, spaces.Box):
                return _encode_choices(space, leaf)
            encoded = jnp.asarray(leaf, jnp.float32)
            if scales and f"{path}_mean" in scales:
                encoded = (encoded - scales[f"{path}_mean"]) * scales[f"{path}_scale"]
                encoded = jnp.clip(encoded, -NORMALIZED_LIMIT, NORMALIZED_LIMIT)
            return encoded if space.shape else encoded[..., None]

        return map_space(encode_leaf, self.space, obs, self._paths)

    def blank(self, rows: int) -> Tree:
        """That many encoded observations of zeros."""
        return map_space(lambda leaf: jnp.zeros((rows, *leaf.shape)), self.encoded_space)


def _encoded_space(space: Space) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _encoded_space(space[key]) for key in sorted(space.keys())})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_encoded_space(part) for part in space.spaces)
    one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    shape = (sum(choice_sizes(space)),) if one_hot else image_shape(space) or space.shape or (1,)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def _encode_choices(space: Space, leaf: Tree) -> jax.Array:
    if isinstance(space, spaces.Discrete):
        return jax.nn.one_hot(jnp.asarray(leaf, jnp.int32) - _wrapped(space.start), int(space.n))
    if not isinstance(space, spaces.MultiDiscrete):
        return jnp.asarray(leaf, jnp.float32)
    sizes = choice_sizes(space)
    leading = jnp.shape(leaf)[: jnp.ndim(leaf) - len(space.shape)]
    values = jnp.asarray(leaf, jnp.int32).reshape(*leading, len(sizes))
    starts = zip(_wrapped(space.start).ravel().tolist(), sizes, strict=True)
    wanted = _wrapped(np.concatenate([start + np.arange(size) for start, size in starts]))
    return jnp.asarray(values[..., np.repeat(np.arange(len(sizes)), sizes)] == wanted, jnp.float32)


def _wrapped(values: ArrayLike) -> NDArray[np.int32]:
    """The low 32 bits, as a large choice arrives. Its distance from the space's start stays exact."""
    return np.asarray(values).astype(np.int32)


def _encode_image(space: spaces.Box | spaces.MultiBinary, leaf: Tree, shape: tuple[int, int, int]) -> jax.Array:
    leading, sides = jnp.ndim(leaf) - len(space.shape), _sides(space)
    assert sides is not None
    moved = jnp.moveaxis(leaf, [leading + side for side in sides], [leading, leading + 1])
    image = moved.reshape(*moved.shape[:leading], *shape).astype(jnp.float32)
    return image if (divisor := pixel_divisor(space)) == 1 else image * (1 / divisor)
