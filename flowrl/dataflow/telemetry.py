"""Counters, metrics, records and messages: what travels beside a plan's items."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, Protocol, TypeAlias

from flowrl.dataflow.resource import Payload, Resource

MAX_UNREAD_RECORDS = 100_000
"""A subscriber that falls further behind loses its oldest records."""

Entry: TypeAlias = tuple[Literal["log", "count", "record", "notify"], str, Payload]
"""One call of a sink's method, with its arguments."""


class TelemetrySink(Protocol):
    """Where a stage's context writes."""

    def log(self, name: str, value: float) -> None: ...
    def count(self, name: str, amount: int) -> None: ...
    def record(self, topic: str, values: Iterable[Payload]) -> None: ...
    def notify(self, resource: str, message: Payload) -> None: ...


class TelemetryBuffer:
    """Collects entries on an actor until the next reply takes them to the driver."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def log(self, name: str, value: float) -> None:
        self._entries.append(("log", name, value))

    def count(self, name: str, amount: int) -> None:
        self._entries.append(("count", name, amount))

    def record(self, topic: str, values: Iterable[Payload]) -> None:
        self._entries.append(("record", topic, list(values)))

    def notify(self, resource: str, message: Payload) -> None:
        self._entries.append(("notify", resource, message))

    def take(self) -> list[Entry]:
        entries, self._entries = self._entries, []
        return entries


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

    def log(self, name: str, value: float) -> None:
        with self._lock:
            if entry := self._sums.get(name):
                entry[0] += value
                entry[1] += 1
            else:
                self._sums[name] = [value, 1]

    def count(self, name: str, amount: int) -> None:
        with self._lock:
            self.counters[name] = self.counters.get(name, 0) + amount

    def record(self, topic: str, values: Iterable[Payload]) -> None:
        records = list(values)
        for queue in self._subscribers.get(topic, ()):
            queue.extend(records)

    def notify(self, resource: str, message: Payload) -> None:
        self._resources[resource].receive(message)

    def enter(self, entries: Iterable[Entry]) -> None:
        """Takes the entries of an actor's reply."""
        for kind, name, value in entries:
            _METHODS[kind](self, name, value)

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


_METHODS: dict[str, Callable[[Telemetry, str, Payload], None]] = {
    "log": Telemetry.log,
    "count": Telemetry.count,
    "record": Telemetry.record,
    "notify": Telemetry.notify,
}

Ledger = Telemetry
Envelope = TelemetryBuffer
Facts = TelemetrySink
