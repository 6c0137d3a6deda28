"""The item that carries gradients from workers to a learner. It loads no JAX."""

from __future__ import annotations

from typing import NamedTuple

from flowrl.trees import Tree


class Gradients(NamedTuple):
    """A batch's gradients, which `ApplyGradients` takes to the learner.

    Attributes:
        policy: The policy's name.
        values: For each learning step, the mean gradient of each array.
        metrics: For each learning step, the means of its metrics.
        rows: The valid rows that the means are over.
        weights_version: The weights that they were computed at.
        statistics: For each learning step, the new values of the running statistics that it moved, or None.
    """

    policy: str
    values: dict[str, dict[str, Tree]]
    metrics: dict[str, dict[str, Tree]]
    rows: int
    weights_version: int
    statistics: dict[str, dict[str, Tree]] | None = None
