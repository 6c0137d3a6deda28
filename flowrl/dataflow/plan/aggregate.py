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
    """Hands the workers' items to a few aggregator actors, so that the driver makes one call for many workers.

    Worker i belongs to aggregator i modulo `count`. For each request of the `AsyncGather` that follows, an
    aggregator asks each of its workers once, waits for all of them, and yields their items in the workers' order.
    The stages from here to the gather run on the aggregators. Counts, episodes and weights travel as without it.

    Args:
        workers: The actors that the stream's source runs on. The aggregators take their executor, their
            environment variables and their `max_restarts`.
        count: How many aggregators.
        name: The name of the aggregators, as a resource.
        placement: What each reserves on a cluster, and where it goes. By default one core, anywhere.

    >>> from flowrl import Actors, AsyncGather, Chunk, ParallelCalls, Take
    >>> workers = Actors(int, count=6, executor="inline")  # Each holds its index.
    >>> plan = ParallelCalls(workers, "__int__") | Aggregate(workers, count=2) | Chunk(3) | AsyncGather()
    >>> sorted({tuple(chunk) for chunk in plan | Take(20)})
    [(0, 2, 4), (1, 3, 5)]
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
