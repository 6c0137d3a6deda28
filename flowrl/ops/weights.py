"""The stage that sends a learner's weights to workers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.context import Context
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.step import Site
from flowrl.errors import ConfigError, check_count
from flowrl.learning.single_trainer import as_trainer, check_trainer
from flowrl.learning.trainer import Trainer
from flowrl.ops.train import require_training
from flowrl.trees import State

T = TypeVar("T")


class BroadcastWeights(Operator[T, T]):
    """Publishes a snapshot of the learner's weights to the workers, and yields each item unchanged.

    Publishing makes no call to the workers. Instead, a worker's next request carries the newest snapshot if the worker
    does not have it yet. The first snapshot is published before any request. The operator's state is the update count
    of its last snapshot.

    To give one worker weights of its own until the next broadcast, see `RolloutWorkers.set_worker_weights`.

    >>> from flowrl import ParallelRollouts, SyncGather, Take, TrainOneStep
    >>> from flowrl.testing import FakeLearner, FakeWorkers
    >>> learner = FakeLearner()
    >>> workers = FakeWorkers(learner.policy, num_workers=1)
    >>> plan = ParallelRollouts(workers, fragment_length=4) | SyncGather() | TrainOneStep(learner)
    >>> plan = plan | BroadcastWeights(learner, workers, every_updates=2)
    >>> [result.batch.weights_version for result in plan | Take(5)]
    [0, 0, 2, 2, 4]

    Args:
        learner: The learner whose weights are published. A `PolicyStore` publishes only what has changed.
        workers: The actors that get the weights.
        every_updates: A new snapshot is published once the learner has made at least this many further updates.

    Raises:
        ConfigError: `learner` is not a trainer, `workers` is not a group of actors, or `every_updates` is below 1.
    """

    driver_only = True
    reads_only = True
    advice = "raise its every_updates"

    def __init__(self, learner: Trainer, workers: ActorGroup, *, every_updates: int = 1) -> None:
        self.learner = check_trainer(self, learner)
        if not isinstance(workers, ActorGroup):
            raise ConfigError(f"BroadcastWeights(learner, workers) takes workers, not {type(workers).__name__}")
        self.workers = workers
        self.every_updates = check_count("BroadcastWeights", "every_updates", every_updates)
        self._published_updates = 0

    def check(self, site: Site) -> None:
        require_training(site, self.learner)
        policy = self.learner.policy
        for other in site.plan:
            step = other.step
            if (
                isinstance(step, BroadcastWeights)
                and step.learner is not self.learner
                and step.learner.policy is policy
            ):
                raise site.error(
                    f"{self.learner!r} and {step.learner!r} both write the weights of {policy!r}; "
                    "give each learner a Policy of its own"
                )
        acts_with = getattr(self.workers, "policy", policy)  # A user's own group of actors may have one.
        read_there = any(other.actors is self.workers and self.learner in other.step.uses() for other in site.plan)
        if site.plan and acts_with is not policy and not read_there:
            raise site.error(
                f"{self.workers!r} neither act with {policy!r} nor run a stage that uses {self.learner!r}; "
                "give the workers and the learner the same Policy"
            )

    def setup(self, context: Context) -> None:
        self._publish()

    def process(self, item: T) -> Iterator[T]:
        if self.learner.updates - self._published_updates >= self.every_updates:
            self._publish()
        yield item

    def get_state(self) -> State:
        return {"published_updates": self._published_updates}

    def set_state(self, state: State) -> None:
        self._published_updates = min(state["published_updates"], self.learner.updates)

    def _publish(self) -> None:
        as_trainer(self.learner).send_weights(self.workers)
        self._published_updates = self.learner.updates
