"""Walks nested spaces. A Dict's keys are always taken sorted, so the order they were given in never matters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from flowrl.trees import Array, Tree, named_leaves

Space: TypeAlias = gym.Space[Any]

SUPPORTED = "a Box, Discrete, MultiDiscrete or MultiBinary, or Dicts and Tuples of those"
LEAF_KINDS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
NO_BOUND = 1e18
"""A bound of this size or more, such as float32's largest value, stands for no bound."""


def map_space(function: Callable[..., object], space: Space, *trees: Tree) -> Tree:
    """Applies `function(leaf space, *leaves)` to each leaf, and returns dicts and tuples nested as the space is."""
    if isinstance(space, spaces.Dict):
        return {key: map_space(function, space[key], *[tree[key] for tree in trees]) for key in sorted(space.keys())}
    if isinstance(space, spaces.Tuple):
        return tuple(map_space(function, part, *[tree[i] for tree in trees]) for i, part in enumerate(space.spaces))
    return function(space, *trees)


def leaf_spaces(space: Space, path: str = "") -> list[tuple[str, Any]]:
    """Each leaf with its path, such as `obs/position`."""
    return list(named_leaves(map_space(lambda leaf: leaf, space), path))


def is_supported(space: Space) -> bool:
    return all(isinstance(leaf, LEAF_KINDS) for _, leaf in leaf_spaces(space))


def choice_sizes(space: Space) -> tuple[int, ...]:
    """How many values each discrete entry of a space can take. A Box has none."""
    sizes: list[int] = []
    for _, leaf in leaf_spaces(space):
        if isinstance(leaf, spaces.Discrete):
            sizes.append(int(leaf.n))
        elif isinstance(leaf, spaces.MultiDiscrete):
            sizes += leaf.nvec.ravel().tolist()
        elif isinstance(leaf, spaces.MultiBinary):
            sizes += [2] * int(np.prod(leaf.shape))
    return tuple(sizes)


def mask_size(action_space: Space) -> int:
    """The length of an action mask: one entry for each value of each discrete choice."""
    return sum(choice_sizes(action_space))


def has_bounds(low: Array, high: Array) -> NDArray[np.bool_]:
    """Which entries of a Box have both bounds."""
    return (low.astype(np.float64) > -NO_BOUND) & (high.astype(np.float64) < NO_BOUND)


def middle_and_half_range(low: Array, high: Array) -> tuple[Array, Array]:
    """What takes -1 and 1 to a Box's bounds. An entry that lacks a bound is left as it is: 0 and 1."""
    bounded = has_bounds(low, high)
    low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    return low / 2 + high / 2, high / 2 - low / 2
