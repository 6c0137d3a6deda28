"""Operators that take training apart, so that workers compute the gradients and the driver applies them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.context import derive_seed
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.step import Site
from flowrl.errors import ConfigError, WiringError, check_count
from flowrl.learning.gradients import Gradients
from flowrl.learning.single_trainer import LearnerLike, as_trainer, check_trainer
from flowrl.learning.trainer import Trainer
from flowrl.losses.no_target import NoTargetError
from flowrl.ops.results import TrainResult, expect
from flowrl.ops.train import Trains, UpdateTargetNetwork, require_training
from flowrl.trees import State, map_leaves

_NO_TARGET = "gradients are computed from a snapshot of the weights, which has no target network; use TrainOneStep"


class ComputeGradients(Operator[Batch, Gradients]):
    """Takes batches, and yields the `Gradients` of the learner's loss on each, as means over the valid rows.

    Before a gather, the operator runs on the workers, with the weights of each request. The learner's `prepare` sees
    one batch at a time, and all the learner's steps are differentiated at the same weights. A snapshot of the weights
    has no target network, so a plan that keeps one for this learner is refused. The operator's state is a count of its
    batches, which seeds the loss's random key.

    >>> from flowrl.testing import FakeLearner, fake_batches
    >>> [gradients.rows for gradients in ComputeGradients(FakeLearner())(fake_batches(2))]
    [8, 6]

    Args:
        learner: The learner whose loss is differentiated, or a `PolicyStore`.

    Raises:
        ConfigError: The learner has more than one epoch or minibatch.
    """

    reads_only = True
    advice = "raise num_workers if there are idle cores, or use a smaller network"

    def __init__(self, learner: Trainer) -> None:
        self.learner = _one_update_per_batch(self, learner)
        self._batches = 0

    def check(self, site: Site) -> None:
        require_training(site, self.learner)
        for other in site.plan:
            if isinstance(other.step, UpdateTargetNetwork) and other.step.learner is self.learner:
                raise site.error(f"{other.name} would have no effect on it: {_NO_TARGET}")

    def process(self, item: Batch) -> Iterator[Gradients]:
        expect(item, Batch, "put it after the rollouts")
        if item.blocks > 1:
            raise ValueError(
                f"the batch is for {item.blocks} updates, but gradients make one; set updates_per_sample=1"
            )
        if (found := as_trainer(self.learner).loss_for(item.policy, self.context)) is None:
            return
        (loss, weights), seed = found, derive_seed(self.context.seed, self._batches)
        self._batches += 1
        try:
            gradients = loss.gradients(weights, item, seed)
        except NoTargetError as error:
            refusal = WiringError(f"the loss reads context.target, but {_NO_TARGET}")
            raise refusal.with_traceback(error.__traceback__) from error
        yield gradients if loss is self.learner else gradients._replace(policy=item.policy)

    def get_state(self) -> dict[str, int]:
        return {"batches": self._batches}

    def set_state(self, state: dict[str, int]) -> None:
        self._batches = state["batches"]


class AverageGradients(Operator[Gradients, Gradients]):
    """Takes gradients, and yields the mean of every `count` of them, weighted by their valid rows.

    The mean equals the gradient of the joined batches. Each policy's gradients are averaged separately, and a network's
    running statistics are averaged in the same way. The mean has the oldest weights version among its parts. The
    operator's state is each policy's running sums, and it yields the mean of an unfinished group when the input ends.

    >>> parts = [Gradients("policy", {"main": {"w": w}}, {}, rows, 0) for w, rows in [(1.0, 3), (5.0, 1)]]
    >>> [(float(mean.values["main"]["w"]), mean.rows) for mean in AverageGradients(2)(parts)]
    [(2.0, 4)]

    Args:
        count: The number of gradients in each mean.

    Raises:
        ConfigError: `count` is not a whole number of at least 1.
    """

    def __init__(self, count: int) -> None:
        self.count = check_count("AverageGradients", "count", count)
        self._sums: dict[str, State] = {}

    def process(self, item: Gradients) -> Iterator[Gradients]:
        expect(item, Gradients, "put it after ComputeGradients")
        means = [item.values, item.metrics, *([item.statistics] if item.statistics else [])]
        trees = map_leaves(lambda mean: np.asarray(mean, np.float32) * item.rows, means)
        group: State = {"trees": trees, "rows": item.rows, "count": 1}
        version = item.weights_version
        if (earlier := self._sums.get(item.policy)) is not None:
            group, version = map_leaves(lambda new, old: new + old, group, earlier), min(version, earlier["version"])
        self._sums[item.policy] = {**group, "version": version}
        if group["count"] >= self.count:
            yield self._take_mean(item.policy)

    def flush(self) -> Iterator[Gradients]:
        while self._sums:
            yield self._take_mean(next(iter(self._sums)))

    def held(self) -> int:
        return sum(group["count"] for group in self._sums.values())

    def get_state(self) -> State:
        return {"sums": dict(self._sums)}

    def set_state(self, state: State) -> None:
        self._sums = dict(state["sums"])

    def _take_mean(self, policy: str) -> Gradients:
        group = self._sums.pop(policy)
        values, metrics, *moved = map_leaves(lambda total: np.asarray(total / max(1, group["rows"])), group["trees"])
        for step, own in metrics.items():  # The norm of a mean is not the mean of the norms.
            own["gradient_norm"] = np.asarray(np.sqrt(sum(np.square(leaf).sum() for leaf in values[step].values())))
        return Gradients(policy, values, metrics, group["rows"], group["version"], *moved)


class ApplyGradients(Trains[Gradients]):
    """Takes gradients, makes one update of the learner from each, and yields a `TrainResult` that has no batch.

    The operator has no state of its own, because the weights and the optimizer belong to the learner. This is the
    wiring of A3C:

    >>> from flowrl import AsyncGather, BroadcastWeights, ParallelRollouts, Take
    >>> from flowrl.testing import FakeLearner, FakeWorkers
    >>> learner = FakeLearner()
    >>> workers = FakeWorkers(learner.policy)
    >>> plan = (
    ...     ParallelRollouts(workers, fragment_length=4)
    ...     | ComputeGradients(learner)
    ...     | AsyncGather(max_in_flight=1)
    ...     | ApplyGradients(learner)
    ...     | BroadcastWeights(learner, workers)
    ... )
    >>> [result.updates for result in plan | Take(3)]
    [1, 2, 3]

    Args:
        learner: The learner to update, or a `PolicyStore`.

    Raises:
        ConfigError: The learner has more than one epoch or minibatch.
    """

    advice = "put AverageGradients before it, or use longer fragments"

    def __init__(self, learner: Trainer) -> None:
        self.learner = _one_update_per_batch(self, learner)

    def check(self, site: Site) -> None:
        if (reason := as_trainer(self.learner).why_no_gradients()) is not None:
            raise site.error(reason)

    def process(self, item: Gradients) -> Iterator[TrainResult]:
        expect(item, Gradients, "put ComputeGradients before it")
        with as_trainer(self.learner).learner_for(item.policy, self.context) as learner:
            if learner is None:
                self.context.count("rows_dropped", item.rows)
                return
            if item.policy != (own := learner.policy.name):
                raise ValueError(
                    f"{self.learner!r} trains {own!r}, but these gradients are for {item.policy!r}; "
                    f"put SelectPolicies({own!r}) before it"
                )
            before = learner.updates
            metrics = learner.apply(item)
        yield self.report(learner, metrics, rows=item.rows, updates_before=before, version=item.weights_version)


def _one_update_per_batch(step: object, learner: LearnerLike) -> LearnerLike:
    for one in as_trainer(check_trainer(step, learner)).update_settings():
        if (one.epochs, one.minibatches) != (1, 1):
            raise ConfigError(
                f"{type(step).__name__} makes one update for each batch, but {one!r} has epochs={one.epochs} "
                f"and minibatches={one.minibatches}; set both to 1, or use TrainOneStep"
            )
    return learner
