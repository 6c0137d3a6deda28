"""What the driver, the aggregators and the workers send to one another."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from flowrl.dataflow.actors.executor import ActorRef, Shared
from flowrl.dataflow.context import Item
from flowrl.dataflow.failure import Failure
from flowrl.dataflow.telemetry import Entry
from flowrl.dataflow.timing import Span, Totals

Updates: TypeAlias = dict[str, tuple[int, Shared]]
"""Published values by their keys, oldest first, each with its version."""

Request: TypeAlias = tuple[int, Shared | None, Shared | None, Updates]
"""The arguments of `ActorHost.serve`."""

Incarnation: TypeAlias = tuple[int, int]
"""An actor's index, and how often it had been replaced."""


class Reply(NamedTuple):
    """One request's items, with the telemetry and timings that go beside them.

    Attributes:
        worker_outcomes: From an aggregator, what became of its workers' requests, without their items.
    """

    items: list[Item]
    telemetry: list[Entry]
    totals: list[Totals]
    spans: list[Span]
    ended: bool
    worker_outcomes: dict[Incarnation, Outcome] | None = None


Outcome: TypeAlias = Reply | Failure | Exception
"""What became of a request: the host's answer, or the reason why there was none."""


class Round(NamedTuple):
    """One request to an aggregator.

    Attributes:
        requests: For each worker that is to be asked. With none, all have ended, and so does the aggregator.
        introduced: The workers that this aggregator does not know yet. A reference is costly to send.
        timeout_s: A worker that takes longer counts as hung.
    """

    requests: dict[Incarnation, Request]
    introduced: dict[Incarnation, ActorRef]
    timeout_s: float | None
