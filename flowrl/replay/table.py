"""Preallocated arrays with an entry for each slot of a ring."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowrl.replay.frames import FramePool, Planes, Refs, planes_of
from flowrl.trees import Tree, map_leaves, named_leaves

Fields = dict[str, Tree]


class Table:
    """Holds fields whose leaves are [slot, ...]. Of images in `obs` it holds references into a pool.

    Args:
        slots: How many entries it has.
        example: Some entries, for their shapes and dtypes.
        sequences: Whether an entry has rows, as [slot, row, ...].
    """

    def __init__(self, slots: int, example: Fields, *, sequences: bool = False) -> None:
        self._sequences = sequences
        self._layout = _layout(example)
        self._pools: dict[str, FramePool] = {}
        lead = 2 if sequences else 1

        def allocate(path: str, leaf: NDArray[Any]) -> NDArray[Any]:
            if (planes := planes_at(path, leaf.shape[lead:], leaf.dtype)) is None:
                return np.zeros((slots, *leaf.shape[1:]), leaf.dtype)
            self._pools[path] = FramePool(leaf.shape[lead:], leaf.dtype, planes)
            return np.zeros((slots, *leaf.shape[1:lead], planes.depth), np.int32)

        self._arrays = map_named(allocate, example)
        self._by_path = dict(named_leaves(self._arrays))

    @classmethod
    def loaded(cls, slots: int, saved: Fields, stacks: dict[str, Any], *, sequences: bool = False) -> Table:
        """A table with what `dump` returned, from slot 0 on."""

        def as_added(path: str, leaf: NDArray[Any]) -> NDArray[Any]:
            if path not in stacks:
                return leaf
            return np.empty((0, *leaf.shape[1:-1], *stacks[path]["shape"]), stacks[path]["dtype"])

        table = cls(slots, map_named(as_added, saved), sequences=sequences)
        for path, leaf in named_leaves(saved):
            if (pool := table._pools.get(path)) is not None:
                leaf = pool.load(stacks[path]["planes"], leaf) if path in stacks else pool.add(leaf)
            table._by_path[path][: len(leaf)] = leaf
        return table

    def check(self, example: Fields) -> None:
        """Raises unless these entries are like its own."""
        if (layout := _layout(example)) != self._layout:
            differing = sorted({path for path, _ in layout.items() ^ self._layout.items()})
            raise ValueError(f"this batch differs from those in the replay buffer in {', '.join(differing)}")

    def write(self, slots: NDArray[np.int64], entries: Fields) -> None:
        """Overwrites some distinct slots."""
        for path, leaf in named_leaves(entries):
            kept = self._by_path[path]
            if (pool := self._pools.get(path)) is not None:
                leaf = pool.add(leaf)
                pool.release(kept[slots])
            kept[slots] = leaf

    def read(self, slots: NDArray[np.int64]) -> Fields:
        """The entries in these slots. Sequences come as a batch has them: [row, slot, ...]."""
        taken: Fields = map_leaves(lambda kept: kept.take(slots, axis=0), self._arrays)
        if self._sequences:
            taken = map_leaves(lambda leaf: np.ascontiguousarray(leaf.swapaxes(0, 1)), taken)
        if not self._pools:
            return taken
        return map_named(lambda path, leaf: self._pools[path].read(leaf) if path in self._pools else leaf, taken)

    def dump(self, slots: NDArray[np.int64]) -> tuple[Fields, dict[str, Any]]:
        """Copies of these entries, with indices in place of images, and by path the planes that those index."""
        stacks: dict[str, Any] = {}

        def copy(path: str, kept: NDArray[Any]) -> NDArray[Any] | Refs:
            if (pool := self._pools.get(path)) is None:
                return kept[slots]
            planes, indices = pool.dump(kept[slots])
            stacks[path] = {"planes": planes, "shape": pool.shape, "dtype": pool.dtype.name}
            return indices

        return map_named(copy, self._arrays), stacks

    def nbytes(self) -> int:
        arrays: int = sum(kept.nbytes for kept in self._by_path.values())
        return arrays + sum(pool.nbytes() for pool in self._pools.values())


def planes_at(path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Planes | None:
    """How a table splits the rows of the leaf at this path, if it does."""
    return planes_of(shape, dtype) if path.partition("/")[0] == "obs" else None


def map_named(function: Callable[[str, Any], Any], fields: Fields) -> Fields:
    """Applies `function` to each leaf's path and value."""
    paths = (path for path, _ in named_leaves(fields))
    mapped: Fields = map_leaves(lambda leaf: function(next(paths), leaf), fields)
    return mapped


def _layout(fields: Fields) -> dict[str, Any]:
    return {path: (leaf.shape[1:], leaf.dtype.kind) for path, leaf in named_leaves(fields)}
