"""Arrays that are read a block at a time, so that saving or loading a buffer needs no second copy of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from flowrl.trees import Array, Tree, map_leaves

BLOCK_BYTES = 4 * 2**20
MIN_STREAMED_BYTES = 2**16
"""A smaller array is not worth calls of its own."""


@dataclasses.dataclass(frozen=True)
class StreamedArray:
    """An array that lies elsewhere: in a ring, on an actor or in a checkpoint. Slicing it reads those rows.

    Attributes:
        read: Takes a start and a stop within its length, and returns those rows.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], Array]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        return self.read(start, stop) if start < stop else np.empty((0, *self.shape[1:]), self.dtype)

    @property
    def nbytes(self) -> int:
        return len(self) * bytes_per_row(self)

    def whole(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        for block in blocks(0, len(self), bytes_per_row(self)):
            array[block] = self[block]
        return array


def bytes_per_row(array: Array | StreamedArray) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def block_rows(row_bytes: int) -> int:
    """How many rows of this size go at once."""
    return max(1, BLOCK_BYTES // max(1, row_bytes))


def blocks(start: int, stop: int, row_bytes: int, *, multiple: int = 1) -> Iterator[slice]:
    """Splits a range of rows into blocks, whose length is a `multiple`."""
    step = block_rows(row_bytes) // multiple * multiple
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def map_streamed(function: Callable[[StreamedArray], object], tree: Tree) -> Tree:
    """Applies `function` to the streamed arrays in a tree, and leaves the rest."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, StreamedArray) else leaf, tree)
