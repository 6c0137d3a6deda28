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
    """Stands in for a `Learner` in any built-in stage, without JAX, and checks what it is given.

    The learner has one weight, `w`, which starts at 0. Each update moves `w` half-way to the batch's mean reward, and
    the `td_error` of a row is `reward - w`.

    The learner raises `AssertionError` for a NaN or an infinity in a valid row, for a valid row right after an
    episode's end, for fields or dtypes that change between batches, and for a weights version that it never had.

    >>> from flowrl import TrainOneStep
    >>> learner = FakeLearner()
    >>> batch = Batch(obs=np.zeros((2, 1)), reward=[[8.0]])
    >>> [result.updates for result in TrainOneStep(learner)([batch, batch])], learner.w
    ([1, 2], 6.0)

    Args:
        policy: The name of its policy.
        name: The resource's name. By default `learner`, or `<policy>_learner` for a policy with another name.

    Attributes:
        policy: The stand-in for a `Policy`, to pass to `FakeWorkers`.
        updates: The number of updates that it has made.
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
        """Checks a batch, and makes one update for each of the batch's blocks.

        Args:
            batch: The batch to train on.

        Returns:
            The metrics of the last update, and a dict with the `td_error` [T, B] from before the first update.

        Raises:
            AssertionError: The batch breaks one of the rules that the class describes.
        """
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
        """Makes one update from gradients, and returns their metrics.

        Args:
            gradients: What `gradients()` returned.

        Raises:
            AssertionError: The gradient is not finite, or comes from a weights version that the learner never had.
        """
        self._check_version(gradients.weights_version)
        if not np.isfinite(slope := float(gradients.values["main"]["w"])):
            raise AssertionError(f"the gradient is {slope}")
        if gradients.rows:
            self.w -= LEARNING_RATE * slope
            self.updates += 1
        return {name: float(value) for name, value in gradients.metrics["main"].items()}

    def weights(self) -> Weights:
        """Returns a snapshot that has `w` as its one parameter.

        Raises:
            AssertionError: The learner is not running in this process.
        """
        if not self.running:
            raise AssertionError(f"{self.name} is not running here; on a worker, use context.weights({self.name})")
        return Weights(self.updates, {"w": np.float64(self.w)}, {})

    def outputs(self, weights: Weights, batch: Batch) -> dict[str, Tree]:
        """Checks `batch`, and returns a dict with each row's `td_error` [T, B] at the given `weights`."""
        check_batch(batch)
        return {"td_error": np.where(batch.valid, batch.reward - weights.params["w"], 0)}

    def gradients(self, weights: Weights, batch: Batch, seed: int = 0) -> Gradients:
        """Returns the gradient of half the mean squared `td_error` of `batch` at `weights`. `seed` is unused."""
        errors = self.outputs(weights, batch)["td_error"]
        rows = batch.valid_rows
        slope, loss = -errors.sum() / max(1, rows), (errors**2).sum() / 2 / max(1, rows)
        metrics = {"loss": loss, "gradient_norm": abs(slope)}
        return Gradients(self.policy.name, {"main": {"w": slope}}, {"main": metrics}, rows, weights.version)

    def keep_target(self, *, every_updates: int, tau: float) -> None:
        """Does nothing, because the fake loss reads no target network."""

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
