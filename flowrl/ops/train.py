"""Operators that change a learner."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator, Mapping

from flowrl.batch import DEFAULT_POLICY, Batch
from flowrl.dataflow.context import Context
from flowrl.dataflow.failure import RowsLostError
from flowrl.dataflow.operator import In, Operator
from flowrl.dataflow.plan.step import Packer, Site
from flowrl.errors import check_count, check_fraction, check_positive
from flowrl.learning.single_trainer import as_trainer, check_trainer
from flowrl.learning.trainer import PolicyLearner, Trainer
from flowrl.ops.fragments import FragmentSource, known_shape
from flowrl.ops.results import EPISODES, TrainResult, expect, naming
from flowrl.ops.transfer import TransferToDevice
from flowrl.rollout.episodes import Episode
from flowrl.trees import Tree
from flowrl.visibility import as_built_in, internal

logger = logging.getLogger("flowrl")


class Trains(Operator[In, TrainResult]):
    """What the stages that update a learner share: how they report."""

    driver_only = True

    def setup(self, context: Context) -> None:
        self._episodes = context.subscribe(EPISODES) if context.shard is None else deque[Episode]()

    @internal
    def report(
        self,
        learner: PolicyLearner,
        metrics: Mapping[str, float],
        *,
        rows: int,
        updates_before: int,
        version: int | None,
        batch: Batch | None = None,
        outputs: Mapping[str, Tree] | None = None,
    ) -> TrainResult:
        """Logs and counts one item's training, and returns its result."""
        context, name, updates = self.context, learner.policy.name, learner.updates
        prefix = "" if name == DEFAULT_POLICY else f"{name}/"
        lag = None if version is None else updates_before - version
        for scope in {"", prefix}:
            context.count(f"{scope}updates", updates - updates_before)
            context.count(f"{scope}trained_rows", rows)
        if rows:
            for metric, value in metrics.items():
                context.log(prefix + metric, value)
        if lag is not None:
            context.log(f"{prefix}weights_lag", lag)
        episodes = tuple(self._episodes.popleft() for _ in range(len(self._episodes)))
        return TrainResult(
            policy=name,
            updates=updates,
            metrics=metrics,
            batch=batch,
            outputs={} if outputs is None else outputs,
            weights_lag=lag,
            episodes=episodes,
        )


class TrainOneStep(Trains[Batch]):
    """Trains the learner on each batch, through all its epochs and minibatches, and yields a `TrainResult`.

    The operator does not send weights to the workers; add `BroadcastWeights` after it. It waits for the device to
    finish, so the profile bills the update to this stage, and a loss that is not finite stops the run before any
    weights go out. The operator has no state of its own, because the weights and the optimizer belong to the learner.

    >>> from flowrl.testing import FakeLearner, fake_batches
    >>> [result.updates for result in TrainOneStep(FakeLearner())(fake_batches(3))]
    [1, 2, 3]

    The operator runs on the driver, except with `LearnerActors`: it then stands before the gather and runs on those
    actors, and its results have no batch. With a `PolicyStore`, it trains each batch's own policy, and counts the rows
    of a policy that has been removed as `rows_dropped`. With a `LearnerGroup`, a batch whose rows were lost with their
    worker or replay shard also counts as `rows_dropped`.

    Args:
        learner: A `Learner`, or any other `Trainer`.

    Raises:
        ConfigError: `learner` is not a trainer.
    """

    advice = "train less for each env step (epochs, or with replay rows_per_env_step), or use larger batches or a GPU"

    def __init__(self, learner: Trainer) -> None:
        self.learner = check_trainer(self, learner, on_actors=True)
        self.driver_only = not as_trainer(learner).trains_on_actors

    def check(self, site: Site) -> None:
        if not self.driver_only and site.actors is not self.learner:
            raise site.error(f"it runs on {self.learner!r}; put it after Replay({self.learner!r}), before the gather")
        if as_built_in(self).packer() is not None:
            for earlier in site.upstream():
                if isinstance(earlier.step, TransferToDevice):
                    raise earlier.error(
                        f"{self.learner!r} trains on its members' devices, not the driver's; "
                        "remove this stage, or set prefetch_batches to 0"
                    )
        if self.advice is TrainOneStep.advice and not any(isinstance(one.step, FragmentSource) for one in site.plan):
            self.advice = "use a smaller network, or a GPU"  # There are no env steps to train less for.
        if (shape := known_shape(site)) is not None:
            with naming(site):
                as_trainer(self.learner).check_batch_shape(*shape)

    def packer(self) -> Packer | None:
        return as_trainer(self.learner).packer()

    def process(self, item: Batch) -> Iterator[TrainResult]:
        expect(item, Batch, "to train again on a result's batch, put Map(lambda result: result.batch) before it")
        with as_trainer(self.learner).learner_for(item.policy, self.context) as learner:
            if learner is None:
                self.context.count("rows_dropped", item.valid_rows)
                return
            before = learner.updates
            try:
                metrics, outputs = learner.train(item)
            except RowsLostError as error:
                logger.warning("%s: %s, so the batch is dropped", self.context.stage, error)
                self.context.count("rows_dropped", item.valid_rows)
                return
        version = item.weights_version if item.policy == learner.policy.name else None
        batch, outputs = (item, outputs) if self.driver_only else (None, {})
        yield self.report(
            learner, metrics, rows=item.valid_rows, updates_before=before, version=version, batch=batch, outputs=outputs
        )


class UpdateTargetNetwork(Operator[TrainResult, TrainResult]):
    """Makes the learner keep a target network that follows its parameters, and yields each result unchanged.

    One batch can hold many updates, so the target moves inside the learner's compiled call, at exactly the right
    update. This stage only sets the rule, and counts the moves as `target_updates`. The target network is part of the
    learner's state.

    >>> from flowrl.testing import FakeLearner, fake_batches
    >>> learner = FakeLearner()
    >>> train = TrainOneStep(learner) | UpdateTargetNetwork(learner, every_updates=2, tau=0.5)
    >>> [result.updates for result in train(fake_batches(2))]
    [1, 2]

    Args:
        learner: The learner, whose loss reads the target network as `context.target`, or a `PolicyStore`.
        every_updates: The number of updates from one move of the target to the next.
        tau: The share of the distance to the current parameters that each move covers. 1 copies the parameters.

    Raises:
        ConfigError: `learner` is not a trainer, `every_updates` is below 1, or `tau` is not above 0 and at most 1.
    """

    driver_only = True
    reads_only = True

    def __init__(self, learner: Trainer, *, every_updates: int = 1, tau: float = 1.0) -> None:
        self.learner = check_trainer(self, learner, on_actors=True)
        self.every_updates = check_count("UpdateTargetNetwork", "every_updates", every_updates)
        self.tau = check_fraction("UpdateTargetNetwork", "tau", check_positive("UpdateTargetNetwork", "tau", tau))

    def check(self, site: Site) -> None:
        require_training(site, self.learner)
        for other in site.plan:
            if other is not site and isinstance(other.step, UpdateTargetNetwork) and other.step.learner is self.learner:
                raise site.error(f"{other.name} also moves the target of {self.learner!r}; keep one of them")

    def setup(self, context: Context) -> None:
        as_trainer(self.learner).keep_target(every_updates=self.every_updates, tau=self.tau)
        self._moves = as_trainer(self.learner).count_target_moves(self.every_updates)

    def process(self, item: TrainResult) -> Iterator[TrainResult]:
        moves = as_trainer(self.learner).count_target_moves(self.every_updates)
        self.context.count("target_updates", moves - self._moves)
        self._moves = moves
        yield item


def require_training(site: Site, learner: object) -> None:
    """Refuses a stage that follows a learner which no stage of the plan can train."""
    holders = [other for other in site.plan if other.actors is None and learner in other.step.uses()]
    on_actors = [other.step.learner for other in site.plan if isinstance(other.step, TrainOneStep) and other.actors]
    if any(learner in (actors, actors.policy) for actors in on_actors):
        return
    if site.plan and all(as_built_in(other.step).reads_only for other in holders):
        raise site.error(
            f"nothing in this plan trains {learner!r}, so its weights would never change; "
            f"add TrainOneStep({learner!r}) before this stage"
        )
