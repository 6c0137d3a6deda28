"""A learner as stages on workers see it: its loss, without its state."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NoReturn

import jax
import numpy as np

from flowrl.batch import Batch
from flowrl.learning.gradients import Gradients
from flowrl.learning.transitions import outputs_for
from flowrl.learning.updates.minibatches import Fields
from flowrl.learning.updates.objective import Evaluated, Objective, Snapshot
from flowrl.policies import backend
from flowrl.policies.network import Module
from flowrl.policies.weights import Weights
from flowrl.trees import Tree


class LearnerHandle:
    """Computes with a snapshot of a learner's weights, on the CPU."""

    def __init__(self, name: str, policy_name: str, weights_key: str, objective: Objective) -> None:
        self.name = name
        self.policy_name = policy_name
        self.weights_key = weights_key
        self._objective = objective
        self._guards_filler = False
        self._outputs = jax.jit(functools.partial(_outputs, objective))
        self._gradients = jax.jit(functools.partial(_gradients, objective), static_argnums=0)

    def compile(self, function: Callable[[Module, Batch], Tree]) -> Callable[[Weights, Batch], Tree]:
        """See `Learner.compile`."""
        return self._objective.model.compile(function)

    def outputs(self, weights: Weights, batch: Batch) -> dict[str, Tree]:
        """See `Learner.outputs`."""
        given = self._objective.for_loss(batch, warns=False)  # The learner does, once for all workers.
        return outputs_for(batch, given, self._outputs(*_arguments(weights, given, 0)))

    def gradients(self, weights: Weights, batch: Batch, seed: int = 0) -> Gradients:
        """See `Learner.gradients`."""
        arguments = _arguments(weights, self._objective.for_loss(batch), seed)
        values, metrics, statistics = jax.tree.map(np.asarray, self._gradients(self._guards_filler, *arguments))
        if not (self._guards_filler or all(np.isfinite(own["gradient_norm"]) for own in metrics.values())):
            self._guards_filler = True
            values, metrics, statistics = jax.tree.map(np.asarray, self._gradients(True, *arguments))
        return Gradients(self.policy_name, values, metrics, batch.valid_rows, weights.version, statistics or None)

    def __reduce__(self) -> tuple[object, ...]:
        return LearnerHandle, (self.name, self.policy_name, self.weights_key, self._objective)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"on a worker, the learner {self.__dict__.get('name')!r} is a handle, with no {name!r}")

    def __repr__(self) -> str:
        return self.name


def _outputs(objective: Objective, at: Snapshot, fields: Fields) -> Fields:
    evaluated = _evaluate(objective, at._replace(target=at.params), fields)
    return {name: value for step in evaluated.values() for name, value in step.outputs.items()}


def _gradients(objective: Objective, guards_filler: bool, at: Snapshot, fields: Fields) -> Tree:
    evaluated = _evaluate(dataclasses.replace(objective, guards_filler=guards_filler), at, fields).items()
    return (
        {name: step.gradients for name, step in evaluated},
        {name: step.metrics for name, step in evaluated},
        {name: step.statistics for name, step in evaluated if step.statistics},
    )


def _evaluate(objective: Objective, at: Snapshot, fields: Fields) -> dict[str, Evaluated]:
    @objective.model.with_fast_convolutions
    def each_step() -> dict[str, Evaluated]:
        batch = objective.prepared(at, Batch.unchecked(dict(fields)))
        return {name: objective.evaluate(name, at, batch) for name in objective.steps}

    return each_step()


def _arguments(weights: Weights, batch: Batch, seed: int) -> tuple[Snapshot, Fields]:
    key = np.array([0, seed], np.uint32)
    updates = backend.to_cpu(np.int32(weights.version))  # One array on the CPU keeps the whole call there.
    at = Snapshot(dict(weights.params), None, dict(weights.scales), dict(weights.variables), key, updates)
    return at, batch.fields
