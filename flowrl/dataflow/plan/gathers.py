"""The steps at which items change hands: from actors to the driver, and from one thread to another."""

from __future__ import annotations

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.plan.step import Step
from flowrl.errors import check_count, check_positive
from flowrl.visibility import internal_attributes


@internal_attributes("max_in_flight")
class Gather(Step):
    """Brings the items of a parallel stream to the driver."""

    keeps_policy = keeps_length = True
    max_in_flight = 1

    def __init__(self, *, timeout_s: float | None = None) -> None:
        name = type(self).__name__
        self.timeout_s = None if timeout_s is None else check_positive(name, "timeout_s", timeout_s)

    def _group_after(self, upstream: ActorGroup | None) -> None:
        return None


@internal_attributes("advice")
class SyncGather(Gather):
    """Brings items to the driver in rounds: it asks every actor once, and yields the replies in the actors' order.

    The next round is requested only after the last item of this round has passed through the whole plan. The next round
    therefore carries any weights that this round led to, and the gather holds at most one reply from each actor. If an
    actor is lost, its replacement is asked again, so that every round is complete.

    >>> from flowrl import ParallelRollouts, Take
    >>> from flowrl.testing import FakeWorkers
    >>> plan = ParallelRollouts(FakeWorkers(num_workers=2), fragment_length=4) | SyncGather() | Take(4)
    >>> [batch.origins[0].worker for batch in plan]
    [0, 1, 0, 1]

    Args:
        timeout_s: An actor that takes longer than this over one request counts as hung, and is replaced. By default,
            the timeout of the actors' group applies.

    Raises:
        ConfigError: `timeout_s` is not above 0.
    """


@internal_attributes("advice")
class AsyncGather(Gather):
    """Brings items to the driver in the order in which they arrive, and keeps every actor busy.

    When a reply has passed through the whole plan, the gather sends that actor a new request. The gather therefore
    holds at most `max_in_flight` replies from each actor, and an actor's weights are at most `max_in_flight` of its own
    requests old.

    >>> from flowrl import ParallelRollouts, Take
    >>> from flowrl.testing import FakeWorkers
    >>> plan = ParallelRollouts(FakeWorkers(num_workers=2), fragment_length=4) | Take(2) | AsyncGather()
    >>> sorted(batch.origins[0].worker for batch in plan)
    [0, 0, 1, 1]

    Args:
        max_in_flight: For each actor, the number of requests that have been sent and whose replies have not yet passed
            through the plan.
        timeout_s: An actor that takes longer than this over one request counts as hung, and is replaced. By default,
            the timeout of the actors' group applies.

    Raises:
        ConfigError: `max_in_flight` is not a whole number of at least 1, or `timeout_s` is not above 0.
    """

    def __init__(self, max_in_flight: int = 2, *, timeout_s: float | None = None) -> None:
        super().__init__(timeout_s=timeout_s)
        self.max_in_flight = check_count("AsyncGather", "max_in_flight", max_in_flight)


@internal_attributes("advice")
class Prefetch(Step):
    """Runs the driver's earlier stages on a separate thread, so that they overlap with the later stages.

    Use this stage to gather and join the next batch while the learner's device makes an update. The price is older
    weights, because the waiting items add to the lag. A plan is refused if this stage comes after a `SyncGather`, or if
    stages on both sides of it use one learner. If the actors before it run inline, there is no thread, and items pass
    straight through.

    >>> from flowrl import Stream
    >>> list(Stream(range(3)) | Prefetch(2))
    [0, 1, 2]

    Args:
        depth: The largest number of items by which the thread may run ahead.

    Raises:
        ConfigError: `depth` is not a whole number of at least 1.
    """

    keeps_policy = keeps_length = passes_references = True

    def __init__(self, depth: int = 2) -> None:
        self.depth = check_count("Prefetch", "depth", depth)
