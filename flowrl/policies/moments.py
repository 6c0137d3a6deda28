"""Running means and variances that can be merged exactly."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Moments(NamedTuple):
    """The mean and variance of `samples` values, in float64."""

    samples: int
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> Moments:
        return cls(0, np.zeros(shape), np.ones(shape))

    @classmethod
    def of(cls, values: NDArray[Any]) -> Moments:
        """Over the first axis."""
        if len(values) == 0:
            return cls.empty(values.shape[1:])
        return cls(len(values), values.mean(axis=0, dtype=np.float64), values.var(axis=0, dtype=np.float64))

    def merge(self, other: Moments) -> Moments:
        """The moments of both sets of values together (Chan et al., 1979)."""
        if other.samples == 0:
            return self
        total = self.samples + other.samples
        share = other.samples / total
        gap = other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(total, self.mean + share * gap, variance)
