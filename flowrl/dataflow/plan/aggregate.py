"""The step that puts a few actors between many workers and the driver."""

from __future__ import annotations

from collections.abc import Callable

from flowrl.dataflow.actors.aggregator import Aggregator
from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.plan.bases import BaseParallelSource
from flowrl.dataflow.plan.step import Site, Step
from flowrl.errors import ConfigError
from flowrl.visibility import internal_attributes


@internal_attributes("advice")
class Aggregate(Step):
    """Puts a few aggregator actors between many workers and the driver, so that the driver makes fewer calls.

    Put this stage between the workers' stages and an `AsyncGather`. Worker i belongs to aggregator i modulo `count`.
    For each request, an aggregator runs one round: it asks each of its workers once, waits for all of them, and yields
    their items in the workers' order. The stages from here to the gather run on the aggregators. Counts and episodes
    travel as they do without aggregators, and the weights travel once in each round for all of an aggregator's workers.
    A stage on the aggregators that reads weights needs `BroadcastWeights(learner, plan.resources["aggregators"])`.

    >>> from flowrl import Actors, AsyncGather, Chunk, ParallelCalls, Take
    >>> workers = Actors(int, count=6, executor="inline")  # Each holds its index.
    >>> plan = ParallelCalls(workers, "__int__") | Aggregate(workers, count=2) | Chunk(3) | AsyncGather()
    >>> sorted({tuple(chunk) for chunk in plan | Take(20)})
    [(0, 2, 4), (1, 3, 5)]

    A round goes at the pace of its slowest worker, and the workers rest while their aggregator works. If the profile
    shows the workers waiting, raise `count` or `fragment_length`.

    A lost worker is skipped until it has been replaced, and a hung worker holds up its round for `timeout_s`. A lost
    aggregator loses its open rounds and their counts, but not the rows that have already reached a replay shard. An
    aggregator counts as hung after twice the workers' `timeout_s`. A checkpoint lets the open rounds finish, and does
    not save the stages on the aggregators, so a run can resume with aggregators added or removed.

    A plan is refused if this stage comes before a `SyncGather`, after the gather, after `Replay`, or twice in one
    stream.

    Args:
        workers: The actors that the stream's source runs on. The aggregators take over their executor, their
            environment variables and their `max_restarts`.
        count: The number of aggregators.
        name: The name of the aggregators as a resource.
        placement: What each aggregator reserves on a cluster, and where it goes. By default one core, anywhere.

    Raises:
        ConfigError: `workers` is not a group of actors, or has fewer actors than `count`.
    """

    advice = "raise its count, or do more in each request (fragment_length)"
    keeps_policy = keeps_length = True

    def __init__(
        self, workers: ActorGroup, *, count: int, name: str = "aggregators", placement: Placement | None = None
    ) -> None:
        if not isinstance(workers, ActorGroup):
            raise ConfigError(f"Aggregate(workers, count=...) takes a group of actors, not {type(workers).__name__}")
        self._aggregators = Aggregators(name, workers, count, placement)
        if count > workers.count:
            raise ConfigError(
                f"Aggregate: count={count} is more than the {workers.count} of {workers!r}, so some aggregators "
                "would have no worker; give each several, such as 16"
            )

    def check(self, site: Site) -> None:
        source, workers = site.upstream()[-1].step, self._aggregators.workers
        assert isinstance(source, BaseParallelSource)
        if source.actors is not workers:
            raise site.error(f"it was given {workers!r}, but its items come from {source.actors!r}; give it those")
        if type(source).not_ready is not BaseParallelSource.not_ready:
            raise site.error(
                f"the driver decides for each shard of {type(source).__name__} when it may be asked, and an "
                "aggregator asks all of its actors at once; remove it, and do more in each request"
            )

    def _group_after(self, upstream: ActorGroup | None) -> ActorGroup:
        return self._aggregators


class Aggregators(ActorGroup):
    """The actors of an `Aggregate`. They call the workers, so they must be on the same executor."""

    def __init__(self, name: str, workers: ActorGroup, count: int, placement: Placement | None) -> None:
        super().__init__(
            name,
            count=count,
            executor=workers.own_executor,
            placement=placement,
            env_vars=workers.env_vars,
            max_restarts=workers.max_restarts,
        )
        self.workers = workers

    def prefer_executor(self, executor: Executor | None) -> None:
        self.executor = self.workers.executor  # Held resources have had their say first.

    def factory(self) -> Callable[[int, int], Aggregator]:
        return Aggregator
