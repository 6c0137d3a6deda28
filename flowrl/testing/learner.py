"""A learner of one number, in NumPy, that checks what it is given."""

from __future__ import annotations

import types
from typing import Self

import numpy as np

from flowrl.batch import DEFAULT_POLICY, Batch
from flowrl.dataflow.resource import Resource
from flowrl.learning.gradients import Gradients
from flowrl.learning.single_trainer import SingleTrainer
from flowrl.policies.weights import Weights, weights_key
from flowrl.testing.batches import check_batch
from flowrl.trees import State, Tree, named_leaves

LEARNING_RATE = 0.5


class FakePolicy(Resource):
    """What ties fake workers to a fake learner, as a `Policy` does for real ones."""

    thread_safe = True
    exploration = types.SimpleNamespace(level_name=None)

    @property
    def weights_key(self) -> str:
        return weights_key(self.name)

    def handle(self) -> Self:
        return self.without_state()


class FakeLearner(Resource, SingleTrainer):
    """Stands in for a `Learner` in any built-in stage, and raises `AssertionError` when it is misused.

    Its one weight, `w`, starts at 0, and each update moves it half-way to the batch's mean reward. Its
    `td_error` is `reward - w`. It refuses NaNs in valid rows, rows that run across an episode's end, weights
    versions that it never had, and batches whose fields or dtypes change.

    >>> from flowrl import TrainOneStep
    >>> learner = FakeLearner()
    >>> batch = Batch(obs=np.zeros((2, 1)), reward=[[8.0]])
    >>> [result.updates for result in TrainOneStep(learner)([batch, batch])], learner.w
    ([1, 2], 6.0)

    Attributes:
        policy: Give this to `FakeWorkers`.
        updates: How many updates it has made.
        batches: Every batch that it trained on in its latest run.
    """

    policy: FakePolicy
    epochs = minibatches = 1

    def __init__(self, *, policy: str = DEFAULT_POLICY, name: str | None = None) -> None:
        super().__init__(name or ("learner" if policy == DEFAULT_POLICY else f"{policy}_learner"))
        self.policy = FakePolicy(policy)
        self.start()

    def start(self) -> None:
        self.w = 0.0
        self.updates = 0
        self.batches: list[Batch] = []

    def train(self, batch: Batch) -> tuple[dict[str, float], dict[str, Tree]]:
        """Checks a batch, and makes one update for each of its blocks. Returns the metrics and the outputs."""
        weights = self.weights()
        gradients = self.gradients(weights, batch)
        if batch.policy == self.policy.name:
            self._check_version(batch.weights_version or 0)
        if self.batches and (changed := _layout(batch) ^ _layout(self.batches[0])):
            raise AssertionError(
                f"this batch differs from the first in {', '.join(sorted(changed))}; a learner would compile "
                "again for it, so give every batch the same fields and dtypes"
            )
        self.batches.append(batch)
        for _ in range(batch.blocks):
            metrics = self.apply(gradients)
            gradients = self.gradients(self.weights(), batch)
        return metrics, self.outputs(weights, batch)

    def apply(self, gradients: Gradients) -> dict[str, float]:
        """Makes one update from gradients, and returns their metrics."""
        self._check_version(gradients.weights_version)
        if not np.isfinite(slope := float(gradients.values["main"]["w"])):
            raise AssertionError(f"the gradient is {slope}")
        if gradients.rows:
            self.w -= LEARNING_RATE * slope
            self.updates += 1
        return {name: float(value) for name, value in gradients.metrics["main"].items()}

    def weights(self) -> Weights:
        """A snapshot, with `w` as its one parameter."""
        if not self.running:
            raise AssertionError(f"{self.name} is not running here; on a worker, use context.weights({self.name})")
        return Weights(self.updates, {"w": np.float64(self.w)}, {})

    def outputs(self, weights: Weights, batch: Batch) -> dict[str, Tree]:
        """Each row's `td_error` at these weights."""
        check_batch(batch)
        return {"td_error": np.where(batch.valid, batch.reward - weights.params["w"], 0)}

    def gradients(self, weights: Weights, batch: Batch, seed: int = 0) -> Gradients:
        """The gradient of half the mean squared `td_error` at these weights."""
        errors = self.outputs(weights, batch)["td_error"]
        rows = batch.valid_rows
        slope, loss = -errors.sum() / max(1, rows), (errors**2).sum() / 2 / max(1, rows)
        metrics = {"loss": loss, "gradient_norm": abs(slope)}
        return Gradients(self.policy.name, {"main": {"w": slope}}, {"main": metrics}, rows, weights.version)

    def keep_target(self, *, every_updates: int, tau: float) -> None:
        """Its loss reads no target."""

    def handle(self) -> Self:
        handle = self.without_state()
        handle.policy = self.policy.handle()
        return handle

    def get_state(self) -> State:
        return {"w": self.w, "updates": self.updates}

    def set_state(self, state: State) -> None:
        self.w, self.updates = float(state["w"]), int(state["updates"])

    def _check_version(self, version: int) -> None:
        if version > self.updates:
            raise AssertionError(f"it was made with weights {version}, but {self.name} is at update {self.updates}")


def _layout(batch: Batch) -> set[str]:
    return {f"{path} ({leaf.dtype}{list(leaf.shape[2:])})" for path, leaf in named_leaves(batch.fields)}
