"""The runner's loop: submit what is allowed, wait for any reply, push it through its stages."""

from __future__ import annotations

import logging
import queue
import random
import threading
import time

from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.dataflow.context import Item
from flowrl.dataflow.runner.pipeline import NOTHING, Pipeline
from flowrl.dataflow.runner.sources import END, EventQueue, RunningSource
from flowrl.dataflow.timing import Trace
from flowrl.errors import StallError, printable

logger = logging.getLogger("flowrl")

TIMEOUT_CHECK_S = 0.2
"""How often a loop looks for overdue requests."""


class Dispatcher:
    """Submits for all of a run's sources, from whichever thread has just freed a slot or earned credit.

    Attributes:
        order: Chooses which inline actor replies next.
    """

    def __init__(self, order: InlineExecutor, trace: Trace | None) -> None:
        self.order = order
        self.trace = trace
        self.lock = threading.RLock()
        self.loops: list[Loop] = []
        self.sources: list[RunningSource] = []
        self.paused = False

    def dispatch(self) -> None:
        """Submits until nothing more is allowed. The caller holds the lock."""
        sources, turn = self.sources, 0
        untried = 0 if self.paused else len(sources)
        while untried:
            source = sources[turn % len(sources)]
            submitted = not source.ended and source.submit()
            untried = (len(sources) if submitted else untried) - 1  # A schedule may now let the others go.
            turn += 1
        if len(self.loops) > 1 and self.loops[0].events.inline:
            self.loops[0].events.wake()
        if not self.paused and self.idle():
            self._end_or_stall()

    def idle(self) -> bool:
        """Whether no request is in flight and no item is on its way through a stage."""
        for loop in self.loops:
            if loop.busy:
                return False
            for source in loop.sources:
                if source.in_flight and not source.ended:
                    return False
        return True

    def waiting(self) -> str:
        """One line for each source that has not ended, with what it waits for."""
        with self.lock:
            live = [source for source in self.sources if not source.ended]
            return "\n".join(printable(f"  {source.node.name} waits for {source.waiting_for()}") for source in live)

    def _end_or_stall(self) -> None:
        live = [source for source in self.sources if not source.ended]
        if len(live) == len(self.sources):
            raise StallError(f"the plan cannot go on, because no source may be asked:\n{self.waiting()}")
        for source in live:  # They depend on a source that has ended, as sampling depends on collecting.
            if not source.delivered:
                logger.warning("%s ends with nothing, while it waits for %s", source.node.name, source.waiting_for())
            source.in_flight += 1
            source.post(END)


class Loop:
    """One thread's sources and stages. A run has one, and one more for each `Prefetch`."""

    def __init__(self, name: str, pipeline: Pipeline, dispatcher: Dispatcher, rng: random.Random) -> None:
        self.name = name
        self.pipeline = pipeline
        self.events = EventQueue()
        self.sources: list[RunningSource] = []
        self.done = False
        self.busy = True
        self._dispatcher = dispatcher
        self._rng = rng
        self._delivering: RunningSource | None = None
        self._waited_s = 0.0
        self._next_timeout_check = 0.0
        pipeline.spans = None if dispatcher.trace is None else []
        dispatcher.loops.append(self)

    def advance(self) -> Item:
        """Does a little work, blocking briefly at most. Returns the next result, or `NOTHING`."""
        if (item := self.pipeline.pump()) is not NOTHING:
            return item
        if self.busy:
            self._settle()
        if self.done:
            return NOTHING
        source, event = self._wait()
        if source is None or source.ended:
            return NOTHING
        source.waited_s += self._waited_s
        source.queued_sum += source.arrived - source.delivered - 1
        source.delivered += 1
        self._waited_s = 0.0
        self.busy = True
        if event is END:
            source.end()
        else:
            source.deliver(event)
            self._delivering = source
        return self.pipeline.pump()

    def _settle(self) -> None:
        """Frees the request whose items are now through, and submits what that allows."""
        if self.pipeline.spans:
            self.flush_trace()
        with self._dispatcher.lock:
            if self._delivering is not None:
                self._delivering.passed()
                self._delivering = None
            done = True
            for source in self.sources:
                if source.node.cancelled and not source.ended:
                    source.stop()
                done = done and source.ended
            # A thread that has ended stays busy until it has said so, as that flushes the stages after it.
            self.done, self.busy = done, done and self is not self._dispatcher.loops[0]
            self._dispatcher.dispatch()

    def flush_trace(self) -> None:
        if (trace := self._dispatcher.trace) is not None and (spans := self.pipeline.take_spans()):
            trace(self.name, spans)

    def _wait(self) -> tuple[RunningSource | None, Item]:
        events, inline = self.events.queue, self.events.inline
        started = time.perf_counter()
        if started >= self._next_timeout_check:
            self._next_timeout_check = started + TIMEOUT_CHECK_S
            for source in self.sources:
                if not source.ended:
                    source.check_timeouts()
        while inline:
            with self._dispatcher.lock:
                index = self._dispatcher.order.choose(inline, self._rng, idle=events.empty())
                if index is None:
                    break
                inline[index], inline[-1] = inline[-1], inline[index]
                actor = inline.pop()
            actor.run_next()
        try:
            return events.get(timeout=TIMEOUT_CHECK_S)
        except queue.Empty:
            return None, None
        finally:
            self._waited_s += time.perf_counter() - started
