"""Images kept as planes, each distinct one once, so that stacked frames cost no more than single ones."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from flowrl.replay.streamed import StreamedArray
from flowrl.trees import Array, Tree, named_leaves

Refs: TypeAlias = NDArray[np.int32]

MIN_PLANE_BYTES = 1024
PLANE_OVERHEAD_BYTES = 170
"""Roughly what it takes to keep track of a plane, which is why small ones are not worth it."""


class Planes(NamedTuple):
    """How an observation splits into planes: along its first axis, or its last."""

    depth: int
    size: int
    """The bytes in one."""
    last: bool


def planes_of(shape: tuple[int, ...], dtype: np.dtype) -> Planes | None:
    """How to split an observation of this shape, or None if it is no large image."""
    if len(shape) < 2 or 0 in shape:
        return None
    # The stack is the short axis, except that in 4x84x84x3 the last one is the colour.
    last = len(shape) > 2 and shape[-1] < shape[0] and not (len(shape) > 3 and shape[0] < shape[1])
    depth = 1 if len(shape) == 2 else shape[-1 if last else 0]
    size = math.prod(shape) // depth * dtype.itemsize
    return Planes(depth, size, last) if size >= MIN_PLANE_BYTES else None


def has_frames(obs: Tree) -> bool:
    """Whether any part of a batch's observations is kept as planes."""
    return any(planes_of(leaf.shape[2:], leaf.dtype) for _, leaf in named_leaves(obs))


class FramePool:
    """Turns images into references to their planes, and back. A plane lives as long as references to it do.

    Planes are matched by their bytes, never by where they came from, so any data comes back exactly.
    Reference 0 is the blank plane, which is never freed, so a new array of references needs no set-up.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, planes: Planes) -> None:
        self.shape, self.dtype, self.planes = shape, dtype, planes
        blank = bytes(planes.size)
        self._data = [blank]
        self._refs = {blank: 0}
        self._counts = np.zeros(1, np.int64)
        self._free: list[int] = []
        self._loaded = np.zeros(0, np.int32)

    def add(self, images: Array) -> Refs:
        """Takes [..., *shape], and returns [..., depth]. Each reference needs a `release`."""
        lead = images.shape[: -len(self.shape)]
        if self.planes.last:
            images = np.moveaxis(images, -1, len(lead))
        planes = np.ascontiguousarray(images, self.dtype).reshape(-1).view(np.uint8).reshape(-1, self.planes.size)
        return self._retained(self._interned(planes).reshape(*lead, self.planes.depth))

    def release(self, refs: Refs) -> None:
        refs = refs[refs > 0]
        np.subtract.at(self._counts, refs, 1)
        for ref in np.unique(refs[self._counts[refs] == 0]).tolist():
            del self._refs[self._data[ref]]
            self._data[ref] = b""
            self._free.append(ref)

    def read(self, refs: Refs) -> Array:
        """The inverse of `add`."""
        values = np.frombuffer(self._joined(refs), self.dtype)
        if self.planes.last:
            # Plane by plane is several times faster than one transposing copy.
            planes = values.reshape(-1, self.planes.depth, self.planes.size // self.dtype.itemsize)
            values = np.stack(list(planes.swapaxes(0, 1)), axis=-1)
        return values.reshape(*refs.shape[:-1], *self.shape)

    def dump(self, refs: Refs) -> StreamedArray:
        """The bytes of the planes that these refer to, as [len(refs), size]."""

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            return np.frombuffer(self._joined(refs[start:stop]), np.uint8).reshape(-1, self.planes.size)

        return StreamedArray((len(refs), self.planes.size), np.dtype(np.uint8), read)

    def load(self, planes: NDArray[np.uint8], indices: Refs) -> Refs:
        """Takes more dumped planes, and returns references for indices into all that it has been given so."""
        if len(planes):
            self._loaded = np.concatenate([self._loaded, self._interned(planes)])
        return self._retained(self._loaded[indices])

    def nbytes(self) -> int:
        objects = len(self._refs) * sys.getsizeof(self._data[0]) + len(self._data) * sys.getsizeof(len(self._data))
        return objects + sum(map(sys.getsizeof, (self._data, self._refs, self._free))) + self._counts.nbytes

    def _retained(self, refs: Refs) -> Refs:
        if len(self._counts) < len(self._data):
            self._counts = np.pad(self._counts, (0, len(self._data) * 5 // 4 - len(self._counts)))
        np.add.at(self._counts, refs, 1)
        return refs

    def _interned(self, planes: NDArray[np.uint8]) -> Refs:
        return np.array([self._intern(plane.tobytes()) for plane in planes], np.int32)

    def _intern(self, plane: bytes) -> int:
        if (ref := self._refs.get(plane)) is None:
            if not self._free:
                self._free.append(len(self._data))
                self._data.append(b"")
            self._refs[plane] = ref = self._free.pop()
            self._data[ref] = plane
        return ref

    def _joined(self, refs: Refs) -> bytes:
        return b"".join(map(self._data.__getitem__, refs.ravel().tolist()))
