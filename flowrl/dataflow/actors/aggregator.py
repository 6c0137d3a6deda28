"""What lives on each aggregator. The driver writes every worker's request, and the aggregator makes the calls."""

from __future__ import annotations

import time

from flowrl.dataflow.actors.executor import ActorRef, Call
from flowrl.dataflow.actors.messages import Incarnation, Outcome, Reply, Round
from flowrl.dataflow.context import Item
from flowrl.dataflow.timing import BORROWED
from flowrl.errors import FlowrlError


class Aggregator:
    """Asks workers, and keeps nothing from one round to the next but the way to reach them."""

    def __init__(self, index: int, restart: int) -> None:
        self._workers: dict[Incarnation, ActorRef] = {}
        self.round = Round({}, {}, None)
        self.outcomes: dict[Incarnation, Outcome] = {}

    def begin(self, round_: Round) -> None:
        """Takes the round that the next `ask()` is to make."""
        self._workers.update(round_.introduced)
        self.round, self.outcomes = round_, {}

    def ask(self) -> list[Item]:
        """Returns the workers' items, and leaves the rest of what became of each request in `outcomes`."""
        round_, items = self.round, []
        calls = {
            incarnation: self._workers[incarnation].call("serve", *request)
            for incarnation, request in round_.requests.items()
            if incarnation in self._workers  # Else it was lost in a round that the driver had not yet heard of.
        }
        deadline = None if round_.timeout_s is None else time.monotonic() + round_.timeout_s
        for incarnation, call in calls.items():
            try:
                _wait(call, deadline)
                outcome = call.result()
            except (FlowrlError, TimeoutError) as error:
                outcome = error.with_traceback(None)
                del self._workers[incarnation]
            if isinstance(outcome, Reply):
                items += outcome.items
                outcome = outcome._replace(items=[])
            self.outcomes[incarnation] = outcome
        return items


def _wait(call: Call, deadline: float | None) -> None:
    """This time is the worker's, whose stages have timed themselves."""
    borrowed_s, started = BORROWED.seconds, time.perf_counter()
    try:
        call.wait(None if deadline is None else max(0.0, deadline - time.monotonic()))
    finally:
        BORROWED.seconds = borrowed_s + time.perf_counter() - started
