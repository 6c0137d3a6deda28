"""The running form of `Prefetch`: a loop on a thread of its own, behind a bounded queue."""

from __future__ import annotations

import dataclasses
import threading

from flowrl.dataflow.plan.gathers import Prefetch
from flowrl.dataflow.runner.loop import Dispatcher, Loop
from flowrl.dataflow.runner.pipeline import NOTHING
from flowrl.dataflow.runner.sources import END, Attachment, RunningSource

JOIN_TIMEOUT_S = 5.0
"""How long closing waits for the thread. Only an upstream stage that blocks for ever outlasts it."""


@dataclasses.dataclass
class _Raised:
    error: BaseException


class RunningPrefetch(RunningSource):
    """Feeds the results of an upstream loop to the loop downstream."""

    def __init__(self, step: Prefetch, attachment: Attachment, upstream: Loop, dispatcher: Dispatcher) -> None:
        super().__init__(step, attachment)
        self._upstream = upstream
        self._dispatcher = dispatcher
        self._room = threading.Semaphore(step.depth)
        self._stopping = False
        self.thread = threading.Thread(target=self._fill, name=f"flowrl {self.node.name}", daemon=True)

    def deliver(self, event: object) -> None:
        if isinstance(event, _Raised):
            raise event.error
        self._room.release()
        self.node.stats.count_input()
        self._pipeline.push(self.node, (event,))

    def stop(self) -> None:
        super().stop()
        self._stopping = True
        for running in self._upstream.sources:
            running.stop()
        self._upstream.busy = False
        self._room.release()
        self._upstream.events.wake()

    def close(self) -> None:
        self.stop()
        if self.thread.is_alive():
            self.thread.join(JOIN_TIMEOUT_S)

    def _fill(self) -> None:
        try:
            self._room.acquire()  # Before an item is made, or one more than `depth` would be waiting.
            while not self._stopping and not self._upstream.done:
                if (item := self._upstream.advance()) is not NOTHING:
                    self._hand_over(item)
                    self._room.acquire()
            with self._dispatcher.lock:
                self._hand_over(END)
                self._upstream.busy = False
                self._dispatcher.dispatch()  # Sources that depended on this one may have been waiting for that.
        except BaseException as error:
            self._hand_over(_Raised(error))
        finally:
            self._upstream.busy = False

    def _hand_over(self, event: object) -> None:
        with self._dispatcher.lock:
            self.in_flight += 1
            self.post(event)
