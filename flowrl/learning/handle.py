"""A learner as stages on workers see it: its maths, without its state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from flowrl.batch import Batch
from flowrl.learning.gradients import Gradients
from flowrl.learning.objective import Objective, Snapshot
from flowrl.policies import backend
from flowrl.policies.weights import Weights


class LearnerHandle:
    """Computes with a snapshot of a learner's weights, on the CPU."""

    def __init__(self, name: str, policy_name: str, weights_key: str, objective: Objective) -> None:
        self.name = name
        self.policy_name = policy_name
        self.weights_key = weights_key
        self._objective = objective

    def compile(self, function: Callable[[Any, Batch], Any]) -> Callable[[Weights, Batch], Any]:
        """See `Learner.compile`."""
        return self._objective.model.compile(function)

    def outputs(self, weights: Weights, batch: Batch) -> dict[str, Any]:
        """See `Learner.outputs`."""
        outputs: dict[str, Any] = jax.tree.map(np.asarray, self._outputs(*_arguments(weights, batch, 0)))
        return outputs

    def gradients(self, weights: Weights, batch: Batch, seed: int = 0) -> Gradients:
        """See `Learner.gradients`."""
        values, metrics = jax.tree.map(np.asarray, self._gradients(*_arguments(weights, batch, seed)))
        return Gradients(self.policy_name, values, metrics, batch.valid_rows, weights.version)

    @functools.cached_property
    def _outputs(self) -> Any:
        def outputs(at: Snapshot, fields: Any) -> dict[str, Any]:
            evaluated = self._evaluate(at._replace(target=at.params), fields)
            return {name: value for step in evaluated.values() for name, value in step.outputs.items()}

        return jax.jit(outputs)

    @functools.cached_property
    def _gradients(self) -> Any:
        def gradients(at: Snapshot, fields: Any) -> Any:
            evaluated = self._evaluate(at, fields).items()
            return {name: step.gradients for name, step in evaluated}, {name: step.metrics for name, step in evaluated}

        return jax.jit(gradients)

    def _evaluate(self, at: Snapshot, fields: Any) -> dict[str, Any]:
        batch = self._objective.prepared(at, Batch.unchecked(fields))
        return {name: self._objective.evaluate(name, at, batch) for name in self._objective.steps}

    def __reduce__(self) -> tuple[Any, ...]:
        return LearnerHandle, (self.name, self.policy_name, self.weights_key, self._objective)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"on a worker, the learner {self.__dict__.get('name')!r} is a handle, with no {name!r}")

    def __repr__(self) -> str:
        return self.name


def _arguments(weights: Weights, batch: Batch, seed: int) -> tuple[Snapshot, Any]:
    key = np.array([0, seed], np.uint32)
    updates = backend.to_cpu(np.int32(weights.version))  # One array on the CPU keeps the whole call there.
    return Snapshot(
        dict(weights.params), None, dict(weights.scales), dict(weights.variables), key, updates
    ), batch.fields
