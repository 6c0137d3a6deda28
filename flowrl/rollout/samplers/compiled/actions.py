"""What `ActionDecoder` and `Previous` do with actions on the host, in a form that JAX can trace."""

from __future__ import annotations

import math

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from flowrl.envs.compiled.traced import dtype_of
from flowrl.envs.previous import Previous
from flowrl.envs.spaces import LeafSpace, Space, bounds, choice_sizes, map_space, middle_and_half_range
from flowrl.trees import Tree, named_leaves


def decode(space: Space, actions: jax.Array) -> Tree:
    """The env's actions, for the policy's actions of N rows."""
    flat = actions.reshape(len(actions), -1)
    starts = {False: 0, True: len(choice_sizes(space))}

    def decode_leaf(leaf: LeafSpace) -> jax.Array:
        is_box, shape = isinstance(leaf, gym.spaces.Box), leaf.shape or ()
        first, starts[is_box] = starts[is_box], starts[is_box] + math.prod(shape)
        entries, dtype = flat[:, first : starts[is_box]].reshape(-1, *shape), dtype_of(leaf)
        low, high = bounds(leaf)
        if not is_box:
            return (entries.astype(jnp.int32) + low.astype(np.int32)).astype(dtype)
        middle, half_range = middle_and_half_range(low, high)
        scaled = middle + entries * half_range
        return jnp.clip(scaled if dtype.kind == "f" else jnp.rint(scaled), *_as_floats(low, high)).astype(dtype)

    return map_space(decode_leaf, space)


def as_previous(space: Space, actions: Tree) -> jax.Array:
    """The env's actions as observations hold them with `observe_previous`."""
    codes = map_space(lambda leaf, action: Previous(leaf, leaf).encode(action), space, actions)
    return jnp.concatenate([code for _, code in named_leaves(codes)], axis=1)


def _as_floats(*limits: Tree) -> list[Tree]:
    with np.errstate(over="ignore"):  # A float64 bound beyond float32 becomes an infinity, which clips nothing.
        return [limit.astype(jax.dtypes.canonicalize_dtype(np.float64)) for limit in limits]
