"""Finds values that a cast changes. Compiled code cannot raise, so it hands them to the host, which does."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Cast(NamedTuple):
    """A place where a method's result gets a dtype that cannot hold all of its possible values.

    Attributes:
        needed: Says what was declared.
    """

    method: str
    path: str
    needed: str

    def problem(self, value: np.generic | np.ndarray) -> str:
        return f"{self.method}() returned {value} as {value.dtype} in {self.path!r}, but {self.needed}"


Lost = dict[Cast, jax.Array]
"""The first value that each cast changed, or else 0, which none changes. It is empty where all dtypes fit."""


def lost_in(cast: Cast, value: jax.Array, dtype: np.dtype) -> Lost:
    """A cast to floats is not watched: it rounds, and what overflows is no longer finite."""
    if dtype.kind not in "iub" or np.can_cast(value.dtype, dtype) or not value.size:
        return {}
    value = value.ravel()
    narrow = value.astype(dtype)
    changed = (narrow.astype(value.dtype) != value) | ((narrow < 0) != (value < 0))
    return {cast: jnp.where(changed, value, 0)[changed.argmax()]}
