"""Counters, metrics, records and messages: what travels beside a plan's items."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping
from typing import Literal, TypeAlias

from flowrl.dataflow.resource import Payload, Resource

MAX_UNREAD_RECORDS = 100_000
"""A subscriber that falls further behind loses its oldest records."""

Entry: TypeAlias = tuple[Literal["log", "count", "record", "notify"], str, Payload]
"""One call of a stage's context: its method, a name or a topic, and a value."""

TelemetryBuffer: TypeAlias = list[Entry]
"""Keeps entries on an actor, until the next reply takes them to the driver."""


class Telemetry:
    """Adds up a run's telemetry on the driver. Stages write to it; only reports read it."""

    def __init__(self, resources: Mapping[str, Resource]) -> None:
        self.counters: dict[str, int] = {}
        self._resources = resources
        self._sums: dict[str, list[float]] = {}
        self._means: dict[str, float] = {}
        self._earlier: dict[str, tuple[float, float]] = {}
        self._subscribers: dict[str, list[deque[Payload]]] = {}
        self._lock = threading.Lock()

    def append(self, entry: Entry) -> None:
        """Takes an entry from a stage on the driver, or from an actor's reply."""
        kind, name, value = entry
        if kind == "log":
            with self._lock:
                if sums := self._sums.get(name):
                    sums[0] += value
                    sums[1] += 1
                else:
                    self._sums[name] = [value, 1]
        elif kind == "count":
            with self._lock:
                self.counters[name] = self.counters.get(name, 0) + value
        elif kind == "record":
            for queue in self._subscribers.get(name, ()):
                queue.extend(value)
        else:
            self._resources[name].receive(value)

    def subscribe(self, topic: str) -> deque[Payload]:
        queue: deque[Payload] = deque(maxlen=MAX_UNREAD_RECORDS)
        self._subscribers.setdefault(topic, []).append(queue)
        return queue

    def take_metrics(self) -> dict[str, float]:
        """Each metric's mean since the last call. One that was not logged since keeps its value."""
        with self._lock:
            self._means.update((name, total / count) for name, (total, count) in self._sums.items())
            self._earlier.update((name, self._total(name)) for name in self._sums)
            self._sums.clear()
            return dict(self._means)

    def mean(self, name: str) -> float | None:
        """A metric's mean over the whole run, or None if it was never logged."""
        with self._lock:
            total, count = self._total(name)
        return total / count if count else None

    def _total(self, name: str) -> tuple[float, float]:
        earlier, recent = self._earlier.get(name, (0.0, 0.0)), self._sums.get(name, (0.0, 0.0))
        return earlier[0] + recent[0], earlier[1] + recent[1]


TelemetrySink: TypeAlias = Telemetry | TelemetryBuffer
"""Where a stage's context writes."""
