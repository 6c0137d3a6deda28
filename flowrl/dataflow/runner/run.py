"""One run of a plan, from starting its resources to closing them."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Protocol, Self

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.group import start_on
from flowrl.dataflow.context import Item
from flowrl.dataflow.failure import StageFailedError
from flowrl.dataflow.plan.step import Stages
from flowrl.dataflow.plan.wiring import check_wiring, plan_resources
from flowrl.dataflow.resource import close_resources
from flowrl.dataflow.runner.assembly import Assembly
from flowrl.dataflow.runner.gathers import RunningGather
from flowrl.dataflow.runner.pipeline import NOTHING
from flowrl.dataflow.runner.prefetch import RunningPrefetch
from flowrl.dataflow.telemetry import Telemetry
from flowrl.dataflow.timing import Trace

logger = logging.getLogger("flowrl")

QUIET_WARNING_S = 60.0
"""After this long without a result, a run says what its sources wait for. The interval then doubles."""


class Restore(Protocol):
    """Puts saved state back, at the two points of start-up where that can be done."""

    def resources(self, run: Run) -> None:
        """Called when the resources have started, and no stage has seen them."""

    def stages(self, run: Run) -> None:
        """Called when the stages have been set up, and no request has been made."""


class Run:
    """Checks a plan when made, starts it in `open()`, and works on it in `advance()`.

    Args:
        stages: The plan.
        seed: Seeds the stages and the inline arrival order. By default, that of the first resource.
        executor: Where all actors go. By default each group's own choice holds.
        trace: Gets each thread's and actor's spans of work, in wall-clock time.
        whole_plan: False when an operator is tried alone, so that nothing is expected of other stages.
    """

    def __init__(
        self,
        stages: Stages,
        *,
        seed: int | None = None,
        executor: Executor | None = None,
        trace: Trace | None = None,
        whole_plan: bool = True,
    ) -> None:
        check_wiring(stages, whole_plan=whole_plan, executor=executor)
        self.stages = stages
        self.resources = plan_resources(stages)
        seeds = (seed, *(resource.seed for resource in self.resources.values()), 0)
        self.seed = next(value for value in seeds if value is not None)
        self.telemetry = Telemetry(self.resources)
        self.closed = False
        self._executor = executor
        self._trace = trace
        self._cleanup = contextlib.ExitStack()
        self._drained: deque[Item] = deque()

    def open(self, restore: Restore | None = None) -> Self:
        """Starts the resources and sets up the stages. After an error, nothing is left running."""
        resources = list(self.resources.values())
        start_on(self._executor, resources)
        self.assembly = Assembly(resources, self.telemetry, self.seed, self._executor, self._trace)
        self._cleanup.callback(self._forget_programs)
        self._cleanup.callback(close_resources, resources)
        self._cleanup.callback(self._close_sources)
        try:
            self._begin(restore)
        except BaseException as error:
            self.close()
            raise _public(error)  # noqa: B904 - It brings its own cause.
        self.start_clock()
        self._quiet_s = QUIET_WARNING_S
        return self

    def start_clock(self) -> None:
        """Counts `elapsed_s` from now. A caller with start-up work of its own calls it again after that."""
        self._opened_at = self._result_at = time.monotonic()

    def _begin(self, restore: Restore | None) -> None:
        if restore is not None:
            restore.resources(self)
        self.assembly.add(self.stages)
        if restore is not None:
            restore.stages(self)
        for loop in self.assembly.dispatcher.loops:
            loop.pipeline.begin()
        for source in self.assembly.sources:
            if isinstance(source, RunningPrefetch):
                source.thread.start()

    @property
    def done(self) -> bool:
        """Whether every source has ended and every stage has been flushed."""
        return self.assembly.main.done and not self._drained

    @property
    def elapsed_s(self) -> float:
        """The time from the end of start-up until now, or until it closed."""
        return (self._closed_at if self.closed else time.monotonic()) - self._opened_at

    def advance(self) -> Item:
        """Does a little work, blocking briefly at most. Returns the next result, or `NOTHING`."""
        return self._drained.popleft() if self._drained else self._work(self.assembly.main.advance)

    @contextlib.contextmanager
    def drained(self, timeout_s: float) -> Iterator[None]:
        """Holds the run between items, so that its state can be read. Results wait for `advance()`.

        It submits nothing more, finishes the item under way, and gives the requests in flight `timeout_s` to
        pass through. Any that take longer come in afterwards.
        """
        dispatcher, main = self.assembly.dispatcher, self.assembly.main
        deadline = time.monotonic() + timeout_s
        dispatcher.paused = True
        try:
            while not main.done and not dispatcher.idle() and time.monotonic() < deadline:
                if main.busy:
                    main.events.wake()  # If this was the last request, there will be nothing to wait for.
                if (item := self._work(main.advance)) is not NOTHING:
                    self._drained.append(item)
            while (item := self._work(main.pipeline.pump)) is not NOTHING:
                self._drained.append(item)
            yield
        finally:
            dispatcher.paused = False
            main.busy = True  # So that its next step submits again.

    def _work(self, step: Callable[[], Item]) -> Item:
        try:
            item = step()
        except StageFailedError as error:
            failed = _public(error)
        else:
            if item is not NOTHING:
                self._result_at = 0.0
            else:
                self._warn_if_quiet()
            return item
        raise failed

    def results(self) -> Generator[Item, None, None]:
        """Opens the run, yields its results, and closes it."""
        with self:
            while not self.done:
                if (item := self.advance()) is not NOTHING:
                    yield item

    def close(self) -> None:
        """Stops the threads and closes the resources. Requests in flight are dropped."""
        if not self.closed:
            self.closed, self._closed_at = True, time.monotonic()
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _warn_if_quiet(self) -> None:
        now = time.monotonic()
        if not self._result_at:  # The clock starts here, so that the caller's own pauses do not count.
            self._result_at = now
        elif now - self._result_at > self._quiet_s:
            logger.warning("no result for %.0f s:\n%s", now - self._result_at, self.assembly.dispatcher.waiting())
            self._quiet_s *= 2

    def _close_sources(self) -> None:
        self.assembly.dispatcher.paused = True
        for source in self.assembly.sources:
            source.close()
        self.assembly.main.flush_trace()

    def _forget_programs(self) -> None:
        for source in self.assembly.sources:
            if isinstance(source, RunningGather):
                for stages in source.all_stages:
                    stages.forget()


def _public(error: BaseException) -> BaseException:
    return error.failure.to_error() if isinstance(error, StageFailedError) else error
