"""Running means and variances that can be merged exactly."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrl.trees import Array, State

logger = logging.getLogger("flowrl")

FIXED = 2**62
"""Moments of this many samples never change. It is saved as any count is, so they stay fixed after a resume."""


class Moments(NamedTuple):
    """The mean and variance of `samples` values, in float64."""

    samples: int
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> Moments:
        return cls(0, np.zeros(shape), np.ones(shape))

    @classmethod
    def of(cls, values: Array) -> Moments:
        """Over the first axis."""
        if len(values) == 0:
            return cls.empty(values.shape[1:])
        return cls(len(values), values.mean(axis=0, dtype=np.float64), values.var(axis=0, dtype=np.float64))

    def merge(self, other: Moments) -> Moments:
        """The moments of both sets of values together (Chan et al., 1979)."""
        if other.samples == 0 or self.samples >= FIXED:
            return self
        total = self.samples + other.samples
        share = other.samples / total
        gap = other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(total, self.mean + share * gap, variance)


def to_start_from(policy: str, saved: Mapping[str, State], updates: int) -> dict[str, State]:
    """The normalizers' state for a run that begins with a saved policy, which `updates` updates have trained.

    Only workers take statistics, so a policy that was trained without any, as from logged data, has learned
    from unscaled observations. Statistics from the new run would change all its inputs, so none are taken.
    """
    empty = [name for name, moments in saved.items() if updates and not moments["samples"]]
    if fixed := [name for name in empty if name != "return"]:
        logger.warning(
            "init_from: %r was trained while its normalizer of %s had no statistics, so this run takes none either, "
            "and the policy acts as it did",
            policy,
            ", ".join(fixed),
        )
    if "return" in empty:
        logger.warning(
            "init_from: %r was trained while its normalizer of rewards had no statistics; this run takes them, "
            "so any values that it has learned have to adapt to the new scale",
            policy,
        )
    return {name: {**moments, "samples": FIXED} if name in fixed else moments for name, moments in saved.items()}
