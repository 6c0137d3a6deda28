"""A snapshot of everything that a worker needs from a learner."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Self


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """An immutable snapshot, in read-only NumPy arrays.

    Attributes:
        version: The learner's update count.
        params: The network's arrays, by path, such as `actor/layers/0/kernel`.
        scales: The normalizers' shifts and scales that go with them.
        variables: The losses' adaptive coefficients.
    """

    version: int
    params: Mapping[str, Any]
    scales: Mapping[str, Any]
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
