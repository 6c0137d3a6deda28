"""Priorities in a wide tree, so that drawing or changing many takes a few vector operations."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from flowrl import blas
from flowrl.replay.table import Ids

FAN_OUT = 16
MAX_TOP_LEVEL = 2048
"""The top level is searched directly, which is faster than the levels that it replaces."""

_PREFIX_SUMS = np.triu(np.ones((FAN_OUT, FAN_OUT)))


class PriorityTree:
    """Non-negative numbers, one for each slot, with the sums and the smallest positive ones above them.

    Parents are recomputed from their children, never adjusted, so rounding errors do not build up.
    """

    def __init__(self, capacity: int) -> None:
        sizes = [-(-capacity // FAN_OUT) * FAN_OUT]
        while sizes[-1] > MAX_TOP_LEVEL:
            sizes.append(-(-sizes[-1] // FAN_OUT**2) * FAN_OUT)
        self._sums = [np.zeros(size) for size in sizes]
        self._minima = [np.full(size, np.inf) for size in sizes]

    @property
    def total(self) -> float:
        return float(self._sums[-1].sum())

    @property
    def smallest(self) -> float:
        """The smallest value above zero."""
        return float(self._minima[-1].min())

    def nbytes(self) -> int:
        return sum(level.nbytes for level in (*self._sums, *self._minima))

    def get(self, slots: Ids) -> NDArray[np.float64]:
        return self._sums[0][slots]

    def set(self, slots: Ids, values: NDArray[np.float64]) -> None:
        """Where a slot comes twice, its last value holds."""
        self._sums[0][slots] = values
        self._minima[0][slots] = np.where(values > 0, values, np.inf)
        for level in range(1, len(self._sums)):
            slots = np.sort(slots // FAN_OUT)
            slots = slots[np.flatnonzero(np.diff(slots, prepend=-1))]
            self._sums[level][slots] = blas.dot(_children(self._sums[level - 1], slots), _PREFIX_SUMS[:, -1])
            self._minima[level][slots] = _children(self._minima[level - 1], slots).T.copy().min(axis=0)

    def find(self, fractions: NDArray[np.float64]) -> Ids:
        """The slots at these fractions, from 0 up to 1, of the running total. Never one whose value is 0."""
        running = np.cumsum(self._sums[-1])
        remaining = np.minimum(fractions * running[-1], np.nextafter(running[-1], 0))
        slots: Ids = np.searchsorted(running, remaining, side="right")
        remaining -= running[slots] - self._sums[-1][slots]
        each = np.arange(len(slots))
        for sums in self._sums[-2::-1]:
            children = _children(sums, slots)
            running = np.cumsum(children, axis=1)
            remaining = np.clip(remaining, 0, np.nextafter(running[:, -1], 0))  # Rounding can overshoot.
            child = (running > remaining[:, None]).argmax(axis=1)
            remaining -= running[each, child] - children[each, child]
            slots = slots * FAN_OUT + child
        return slots


def mix_by_slot(slots: Ids, errors: NDArray[np.float64], eta: float) -> tuple[Ids, NDArray[np.float64]]:
    """Each slot once, with `eta * max + (1 - eta) * mean` of its errors (Kapturowski et al., 2019)."""
    distinct, group, counts = np.unique(slots, return_inverse=True, return_counts=True)
    largest = np.zeros(len(distinct))
    np.maximum.at(largest, group, errors)
    return distinct, eta * largest + (1 - eta) * np.bincount(group, errors) / counts


def _children(level: NDArray[np.float64], parents: Ids) -> NDArray[np.float64]:
    return level.reshape(-1, FAN_OUT).take(parents, axis=0)
