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
    """A barrier: asks every shard once, waits for all, and yields their items in shard order.

    The next round is requested once the last item has passed through the whole plan, so it carries any
    weights that this round led to.

    Args:
        timeout_s: An actor that takes longer over one request counts as hung, and is replaced.
            The default is the group's own timeout.
    """


@internal_attributes("advice")
class AsyncGather(Gather):
    """Yields items as they arrive, and keeps every actor busy.

    An actor's next request is submitted once its previous item has passed through the whole plan, so its
    weights are at most `max_in_flight` of its own requests old.

    Args:
        max_in_flight: Requests for each actor that are submitted but not yet through the plan.
        timeout_s: An actor that takes longer over one request counts as hung, and is replaced.
            The default is the group's own timeout.
    """

    def __init__(self, max_in_flight: int = 2, *, timeout_s: float | None = None) -> None:
        super().__init__(timeout_s=timeout_s)
        self.max_in_flight = check_count("AsyncGather", "max_in_flight", max_in_flight)


@internal_attributes("advice")
class Prefetch(Step):
    """Runs everything upstream on a thread of its own, at most `depth` items ahead.

    Gathering and batching then overlap a GPU's update. The items in its queue add to the weights' lag,
    so it is refused after `SyncGather`. Where upstream actors run inline there is no thread, and items
    pass straight through.

    >>> from flowrl import Stream
    >>> list(Stream(range(3)) | Prefetch(2))
    [0, 1, 2]
    """

    keeps_policy = keeps_length = passes_references = True

    def __init__(self, depth: int = 2) -> None:
        self.depth = check_count("Prefetch", "depth", depth)
