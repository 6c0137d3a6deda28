"""Keeps observations of any space in one NumPy array, so that samplers index and copy them all alike."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from flowrl.envs.spaces import Space, map_space
from flowrl.trees import Array, Tree, map_leaves

Rows: TypeAlias = int | slice | Sequence[int] | Array | EllipsisType | None


class Layout:
    """A plain array for a space without parts, and a structured one, with a field for each leaf, for the others.

    Values are written by key, so the order of a space's or an observation's keys never matters.
    """

    def __init__(self, space: Space) -> None:
        fields: list[tuple[object, ...]] = []

        def add_field(leaf: Space) -> str:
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

    def __setitem__(self, index: Rows, value: Tree) -> None:
        map_leaves(lambda field, leaf: field.__setitem__(index, leaf), self._fields, value)


def take_rows(tree: Tree, rows: Rows) -> Tree:
    """Indexes the first axis of every leaf."""
    return map_leaves(lambda leaf: leaf[rows], tree)
