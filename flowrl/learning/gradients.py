"""The item that carries gradients from workers to a learner. It loads no JAX."""

from __future__ import annotations

from typing import NamedTuple

from flowrl.trees import Tree


class Gradients(NamedTuple):
    """The gradients of one batch, which `ComputeGradients` yields and `ApplyGradients` takes to the learner.

    Attributes:
        policy: The policy's name.
        values: For each learning step, the mean gradient of each array that the step trains, by the array's path.
        metrics: For each learning step, the means of its metrics.
        rows: The number of valid rows that the means are taken over.
        weights_version: The version of the weights at which the gradients were computed.
        statistics: For each learning step, the new values of the running statistics that it moved, such as BatchNorm's.
            None if no step moved any.
    """

    policy: str
    values: dict[str, dict[str, Tree]]
    metrics: dict[str, dict[str, Tree]]
    rows: int
    weights_version: int
    statistics: dict[str, dict[str, Tree]] | None = None
