"""Keeps observations of any space in one NumPy array, so that samplers index and copy them all alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from flowrl.envs.spaces import map_space
from flowrl.trees import Tree, map_leaves

Array: TypeAlias = NDArray[Any]


class Layout:
    """A plain array for a space without parts, and a structured one, with a field for each leaf, for the others.

    Values are written by key, so the order of a space's or an observation's keys never matters.
    """

    def __init__(self, space: gym.Space[Any]) -> None:
        fields: list[Any] = []

        def add_field(leaf: gym.Space[Any]) -> str:
            fields.append((name := f"f{len(fields)}", leaf.dtype, leaf.shape))
            return name

        self._space = space
        self._names = map_space(add_field, space)
        self._plain = isinstance(self._names, str)
        self._dtype = np.dtype(space.dtype) if self._plain else np.dtype(fields, align=True)

    def zeros(self, count: int) -> Array:
        """Room for that many observations."""
        return np.zeros((count, *(self._space.shape or ())), self._dtype)

    def view(self, array: Array) -> Tree:
        """The observations as a tree of arrays that share the memory of `array`."""
        return array if self._plain else map_leaves(array.__getitem__, self._names)

    def unpack(self, array: Array) -> Tree:
        """The observations as a tree of contiguous arrays."""
        return map_leaves(np.ascontiguousarray, self.view(array))

    def pack(self, value: Tree) -> Array:
        """A copy of one observation, in the form of one of an array's rows."""
        array = self.zeros(1)
        self.writer(array)[0] = value
        return array[0, ...]

    def writer(self, array: Array) -> Array | _Writer:
        """What takes an env's own observation, as `writer[index] = value`, and puts it in `array`."""
        return array if self._plain else _Writer(self.view(array))


class _Writer:
    def __init__(self, fields: Tree) -> None:
        self._fields = fields

    def __setitem__(self, index: Any, value: Tree) -> None:
        map_leaves(lambda field, leaf: field.__setitem__(index, leaf), self._fields, value)


def misfits(space: gym.Space[Any], value: Tree, path: str = "obs", rows: tuple[int, ...] = ()) -> Iterator[str]:
    """Says where a value lacks the keys, length or shape of its space, after the leading axes `rows`."""
    if isinstance(space, gym.spaces.Dict):
        if not isinstance(value, Mapping):
            yield f"{path} is a {type(value).__name__}, but its space is a Dict"
            return
        for key, part in space.spaces.items():
            if key in value:
                yield from misfits(part, value[key], f"{path}/{key}", rows)
            else:
                yield f"{path} lacks the key {key!r}"
    elif isinstance(space, gym.spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or _length(value) != len(space.spaces):
            yield f"{path} must be a tuple of {len(space.spaces)} parts, as its space is"
            return
        for index, (part, own) in enumerate(zip(space.spaces, value, strict=True)):
            yield from misfits(part, own, f"{path}/{index}", rows)
    else:
        wanted = (*rows, *(space.shape or ()))
        try:
            if (shape := np.shape(value)) != wanted:
                yield f"{path} has the shape {shape}, but its space needs the shape {wanted}"
        except ValueError:
            yield f"{path} is ragged, but its space needs the shape {wanted}"


def _length(parts: Any) -> int | None:
    return len(parts) if getattr(parts, "ndim", 1) else None


def check_form(space: gym.Space[Any], value: Tree, problem: str, rows: tuple[int, ...] = ()) -> None:
    """Raises `ValueError` for the first of a value's `misfits`."""
    if misfit := next(misfits(space, value, rows=rows), None):
        raise ValueError(f"{problem}: {misfit}") from None


def take_rows(tree: Tree, rows: Any) -> Tree:
    """Indexes the first axis of every leaf."""
    return map_leaves(lambda leaf: leaf[rows], tree)
