"""Preallocated arrays with an entry for each slot of a ring."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypedDict

import numpy as np
from numpy.typing import NDArray

from flowrl.replay.frames import FramePool, Planes, planes_of
from flowrl.replay.streamed import StreamedArray
from flowrl.trees import Array, Tree, map_leaves, map_named_leaves, named_leaves

MASK = "action_mask"

Ids: TypeAlias = NDArray[np.int64]
Fields: TypeAlias = dict[str, Tree]
ByAge: TypeAlias = Callable[[Callable[[Ids], Array]], StreamedArray]
"""Makes an array of the slots in use, oldest first, from a function that gives the values of some slots."""


class Stack(TypedDict):
    """The distinct planes of one image in `obs`, as they are saved, and the form of that image."""

    planes: Array | StreamedArray
    shape: tuple[int, ...]
    dtype: str


Stacks: TypeAlias = dict[str, Stack]


class Table:
    """Holds fields whose leaves are [slot, ...]. Of images in `obs` it holds references into a pool.

    A leaf keeps the dtype of the example until that would change a value, and is then widened.

    Args:
        slots: How many entries it has.
        example: Some entries, for their shapes and dtypes.
        sequences: Whether an entry has rows, as [slot, row, ...].

    Attributes:
        loaded: Whether it has been given saved entries.
    """

    def __init__(self, slots: int, example: Fields, *, sequences: bool = False) -> None:
        self._slots, self._sequences = slots, sequences
        self.loaded = False
        self._layout = _layout(example)
        self._pools: dict[str, FramePool] = {}
        lead = 2 if sequences else 1

        def allocate(path: str, leaf: Array) -> Array:
            if (planes := planes_at(path, leaf.shape[lead:], leaf.dtype)) is None:
                return np.zeros((slots, *leaf.shape[1:]), leaf.dtype)
            self._pools[path] = FramePool(leaf.shape[lead:], leaf.dtype, planes)
            return np.zeros((slots, *leaf.shape[1:lead], planes.depth), np.int32)

        self._arrays = map_named_leaves(allocate, example)
        self._by_path = dict(named_leaves(self._arrays))

    @classmethod
    def for_saved(cls, slots: int, saved: Fields, stacks: Stacks, *, sequences: bool = False) -> Table:
        """An empty table that can `load` these entries."""

        def as_added(path: str, leaf: Array) -> Array:
            if path not in stacks:
                return leaf
            return np.empty((0, *leaf.shape[1:-1], *stacks[path]["shape"]), stacks[path]["dtype"])

        return cls(slots, map_named_leaves(as_added, saved), sequences=sequences)

    def load(self, slots: Ids, saved: Fields, stacks: Stacks) -> None:
        """Fills unused slots with a piece of what `dump` returned."""
        self.loaded = True
        self._gain_mask(saved)
        if MASK in self._by_path and MASK not in saved:
            self._by_path[MASK][slots] = True
        for path, leaf in named_leaves(saved):
            if path in stacks:
                self._by_path[path][slots] = self._pools[path].load(stacks[path]["planes"][:], leaf)
            else:
                self._write(slots, path, leaf)

    def check(self, example: Fields) -> None:
        """Raises unless these entries are like its own."""
        self._gain_mask(example)
        layout, own = _layout(example), self._layout
        differing = [path for path in sorted(layout | own) if _form(layout.get(path)) != _form(own.get(path))]
        if differing:
            changes = "; ".join(
                f"{path} was {own.get(path, 'absent')}, and is {layout.get(path, 'absent')}" for path in differing
            )
            raise ValueError(
                f"this batch differs from those in the replay buffer in {', '.join(differing)} ({changes}); "
                "give every batch the same fields, with the same shapes and dtypes"
            )

    def write(self, slots: Ids, entries: Fields) -> None:
        """Overwrites some distinct slots."""
        for path, leaf in named_leaves(entries):
            self._write(slots, path, leaf)

    def read(self, slots: Ids) -> Fields:
        """The entries in these slots. Sequences come as a batch has them: [row, slot, ...]."""
        taken: Fields = map_leaves(lambda kept: kept.take(slots, axis=0), self._arrays)
        if self._sequences:
            taken = map_leaves(lambda leaf: np.ascontiguousarray(leaf.swapaxes(0, 1)), taken)
        return self._with_images(taken) if self._pools else taken

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def read_part(self, slots: Ids, *keys: str) -> Tree:
        """What `read` would have under these nested keys, for entries that are no sequences."""
        part = functools.reduce(operator.getitem, keys, self._arrays)
        return self._with_images(map_leaves(lambda kept: kept.take(slots, axis=0), part), "/".join(keys))

    def dump(self, by_age: ByAge) -> tuple[Fields, Stacks]:
        """The entries, with indices in place of images, and by path the planes that those index.

        Nothing is copied yet, so the table must not be written to until they have been read.
        """
        stacks: Stacks = {}

        def streamed(path: str, kept: Array) -> StreamedArray:
            entries = by_age(kept.__getitem__)
            if (pool := self._pools.get(path)) is None:
                return entries
            used = np.unique(kept[: len(entries)])
            stacks[path] = {"planes": pool.dump(used), "shape": pool.shape, "dtype": pool.dtype.name}
            return by_age(lambda slots: np.searchsorted(used, kept[slots]).astype(np.int32))

        return map_named_leaves(streamed, self._arrays), stacks

    def nbytes(self) -> int:
        arrays: int = sum(kept.nbytes for kept in self._by_path.values())
        return arrays + sum(pool.nbytes() for pool in self._pools.values())

    def _with_images(self, taken: Tree, at: str = "") -> Tree:
        pools = self._pools
        return map_named_leaves(lambda path, leaf: pools[path].read(leaf) if path in pools else leaf, taken, at)

    def _gain_mask(self, example: Fields) -> None:
        """Rows that were saved before their env's masks were read allowed every action."""
        if self.loaded and MASK not in self._arrays and isinstance(mask := example.get(MASK), np.ndarray):
            self._arrays[MASK] = self._by_path[MASK] = np.ones((self._slots, *mask.shape[1:]), mask.dtype)
            self._layout |= _layout({MASK: mask})

    def _write(self, slots: Ids, path: str, leaf: Array) -> None:
        kept = self._by_path[path]
        if (pool := self._pools.get(path)) is not None:
            if leaf.dtype != pool.dtype and not _survives(leaf, pool.dtype):
                raise ValueError(
                    f"the replay buffer holds {path} as {pool.dtype}, which would change this batch's {leaf.dtype} "
                    "values; give it one dtype in every batch"
                )
            leaf = pool.add(leaf)
            pool.release(kept[slots])
        elif leaf.dtype != kept.dtype and not _survives(leaf, kept.dtype):
            kept = self._by_path[path] = kept.astype(np.promote_types(kept.dtype, leaf.dtype))
            self._arrays = map_named_leaves(lambda name, _: self._by_path[name], self._arrays)
        kept[slots] = leaf


def planes_at(path: str, shape: tuple[int, ...], dtype: np.dtype) -> Planes | None:
    """How a table splits the rows of the leaf at this path, if it does."""
    return planes_of(shape, dtype) if path.partition("/")[0] == "obs" else None


class _Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _form(leaf: _Leaf | None) -> tuple[tuple[int, ...], str] | None:
    return None if leaf is None else (leaf.shape, leaf.dtype.kind)


def _layout(fields: Fields) -> dict[str, _Leaf]:
    layout: dict[str, _Leaf] = {}
    for path, leaf in named_leaves(fields):
        if path in layout:
            raise ValueError(f"two parts of this batch have the name {path}, so replay would mix them up; rename one")
        layout[path] = _Leaf(leaf.shape[1:], leaf.dtype)
    return layout


def _survives(values: Array, dtype: np.dtype) -> bool:
    """Whether a cast leaves every value as it is."""
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(dtype), values, equal_nan=values.dtype.kind in "fc")
