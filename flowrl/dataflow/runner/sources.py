"""Running sources: what submits requests, and feeds the replies to a pipeline."""

from __future__ import annotations

import inspect
import itertools
import queue
from collections.abc import Generator, Sequence
from typing import NamedTuple

from flowrl.dataflow.actors.inline import InlineActor
from flowrl.dataflow.context import Item
from flowrl.dataflow.plan.bases import Source
from flowrl.dataflow.plan.schedules import Schedule
from flowrl.dataflow.plan.step import Step
from flowrl.dataflow.runner.pipeline import Node, Pipeline
from flowrl.dataflow.telemetry import Telemetry
from flowrl.dataflow.timing import Trace

END = object()
"""The event that tells a source to end."""


class EventQueue:
    """Where one thread's sources announce replies. It is the only thing that the thread blocks on."""

    def __init__(self) -> None:
        self.queue: queue.SimpleQueue[tuple[RunningSource | None, Item]] = queue.SimpleQueue()
        self.inline: list[InlineActor] = []

    def wake(self) -> None:
        self.queue.put((None, None))


class Attachment(NamedTuple):
    """Where a running source is joined to its run.

    Attributes:
        node: The node of `pipeline` that yields its items.
        gates: The schedules that it is under, outermost first, each with the source's branch in it.
    """

    node: Node
    pipeline: Pipeline
    events: EventQueue
    gates: Sequence[tuple[Schedule, str]]
    telemetry: Telemetry
    trace: Trace | None


class RunningSource:
    """Makes one source's requests. Each is in flight from its submitting until its items have passed the plan."""

    synchronous = False

    def __init__(self, source: Step, attachment: Attachment) -> None:
        self.source = source
        self.node, self._pipeline, self._events, self.gates, self._telemetry, self._trace = attachment
        self.in_flight = 0
        self.ended = False
        self.waited_s = 0.0
        self.arrived = 0
        self.delivered = 0
        self.queued_sum = 0

    def submit(self) -> bool:
        """Submits what it has room for and its schedules allow. Returns whether that was anything."""
        return False

    def deliver(self, event: Item) -> None:
        """Takes one of its own events, and perhaps pushes items. `passed()` follows when they are through."""
        raise NotImplementedError

    def passed(self) -> None:
        """Frees the request that was delivered last."""
        self.in_flight -= 1

    def can_produce(self) -> bool:
        return not self.ended

    def check_timeouts(self) -> None:
        """Deals with requests that are overdue."""

    def stop(self) -> None:
        """Submits nothing more, because its items are no longer wanted."""
        self.ended = True

    def close(self) -> None:
        """Frees what it holds, when the run closes."""

    def waiting_for(self) -> str:
        """What stands between this source and its next item."""
        for schedule, branch in self.gates:
            if not schedule.is_open(branch):
                return schedule.explain(branch)
        return "nothing"

    def post(self, event: Item) -> None:
        """Announces a reply. Any thread may call it."""
        self.arrived += 1
        self._events.queue.put((self, event))

    def end(self, items: Sequence[Item] = ()) -> None:
        """Pushes its last items, after which the stages downstream are flushed."""
        self.ended = True
        self._pipeline.push(self.node, items, then_end=True)

    def _is_open(self) -> bool:
        for schedule, branch in self.gates:  # noqa: SIM110 - A generator would cost more than the calls.
            if not schedule.is_open(branch):
                return False
        return True

    def _note_submitted(self, shards: Sequence[int]) -> None:
        self.in_flight += 1
        for schedule, branch in self.gates:
            schedule.submitted(branch, self, shards)


class RunningIterable(RunningSource):
    """Reads an iterable, one item for each request."""

    def __init__(self, source: Source, attachment: Attachment) -> None:
        super().__init__(source, attachment)
        self._items = self._read(source)

    def submit(self) -> bool:
        if self.in_flight or not self._is_open():
            return False
        self._note_submitted((0,))
        self.post(None)
        return True

    def deliver(self, event: None) -> None:
        self.node.stats.count_input()
        self._pipeline.push(self.node, itertools.islice(self._items, 1))

    def close(self) -> None:
        if inspect.getgeneratorstate(self._items) != inspect.GEN_RUNNING:
            self._items.close()

    def _read(self, source: Source) -> Generator[Item, None, None]:
        for item in source.open():  # noqa: UP028 - `yield from` would close an iterator that is the caller's.
            yield item
        self.in_flight += 1
        self.post(END)
