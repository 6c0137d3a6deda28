"""Walks nested spaces. A Dict's keys are always taken sorted, so the order they were given in never matters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from flowrl.trees import Array, Tree, named_leaves

Space: TypeAlias = gym.Space[Any]
LeafSpace: TypeAlias = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary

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


def leaf_arrays(space: Space, value: Tree) -> list[Array]:
    """A value's part for each of `leaf_spaces`."""
    return [leaf for _, leaf in named_leaves(map_space(lambda _, leaf: np.asarray(leaf), space, value))]


def parts_of(space: Space) -> Mapping[str, Space] | Mapping[int, Space] | None:
    """The spaces directly inside a Dict or a Tuple, by key or index. None for a leaf."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, spaces.Dict) else None


def nesting_misfit(space: Space, value: Tree, path: str) -> str | None:
    """Says how a value fails to have each of the `parts_of` its space, if it does."""
    if isinstance(space, spaces.Tuple):
        is_sequence = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
        fits = is_sequence and len(value) == len(space)
        return None if fits else f"{path} must be a tuple of {len(space)} parts, as its space is"
    if not isinstance(value, Mapping):
        return f"{path} is a {type(value).__name__}, but its space is a Dict"
    return next((f"{path} lacks the key {key!r}" for key in parts_of(space) or () if key not in value), None)


def misfits(space: Space, value: Tree, path: str = "obs", rows: tuple[int, ...] = ()) -> Iterator[tuple[str, str]]:
    """Where and how a value lacks the keys, length or shape of its space, after the leading axes `rows`."""
    if (parts := parts_of(space)) is None:
        wanted = (*rows, *(space.shape or ()))
        try:
            if (shape := np.shape(value)) != wanted:
                yield path, f"{path} has the shape {shape}, but its space needs the shape {wanted}"
        except ValueError:
            yield path, f"{path} is ragged, but its space needs the shape {wanted}"
        return
    if problem := nesting_misfit(space, value, path):
        yield path, problem
    for key, part in parts.items():
        if not problem or (isinstance(value, Mapping) and key in value):
            yield from misfits(part, value[key], f"{path}/{key}", rows)


def check_form(space: Space, value: Tree, problem: str, rows: tuple[int, ...] = ()) -> None:
    """Raises `ValueError` for the first of a value's `misfits`."""
    for _, misfit in misfits(space, value, rows=rows):
        raise ValueError(f"{problem}: {misfit}") from None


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


def bounds(space: LeafSpace) -> tuple[Array, Array]:
    """The lowest and the highest value of each entry. They broadcast to the space's shape."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.array(0), np.array(1)
    low = np.asarray(space.start)
    return low, low + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1


def has_bounds(low: Array, high: Array) -> NDArray[np.bool_]:
    """Which entries of a Box have both bounds."""
    return (low.astype(np.float64) > -NO_BOUND) & (high.astype(np.float64) < NO_BOUND)


def middle_and_half_range(low: Array, high: Array) -> tuple[Array, Array]:
    """What takes -1 and 1 to a Box's bounds. An entry that lacks a bound is left as it is: 0 and 1."""
    bounded = has_bounds(low, high)
    low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    return low / 2 + high / 2, high / 2 - low / 2
