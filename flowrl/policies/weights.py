"""A snapshot of everything that a worker needs from a learner."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self, TypeAlias

from flowrl.trees import Tree
from flowrl.visibility import internal

Params: TypeAlias = Mapping[str, Tree]
"""Arrays by name, such as a network's by path. They are NumPy's on the host, and JAX's in compiled code."""


def weights_key(policy: str) -> str:
    """The key under which a policy's weights are published to workers."""
    return f"weights/{policy}"


class WeightArrays(NamedTuple):
    """What acting reads of `Weights`, as a tree that compiled code takes."""

    params: Params
    scales: Params


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """A snapshot of everything that a worker needs from a learner, in read-only NumPy arrays.

    Attributes:
        version: The number of updates that the learner had made.
        params: The network's arrays, by path, such as `actor/layers/0/kernel`.
        scales: The shifts and scales of the normalizers that go with these weights.
        variables: The losses' adaptive coefficients, such as SAC's temperature.
    """

    version: int
    params: Params
    scales: Params
    variables: Params = dataclasses.field(default_factory=dict)

    @internal
    def arrays(self) -> WeightArrays:
        return WeightArrays(dict(self.params), dict(self.scales))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self
