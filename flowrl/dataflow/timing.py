"""The numbers that the runner keeps about each stage."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable

Span = tuple[str, float, float]
"""A stage's name, the `perf_counter` time at which it began some work, and how long that took."""

Trace = Callable[[str, list[Span]], None]
"""Takes a thread's or an actor's name, and its spans in wall-clock time."""

Totals = tuple[int, int, float, float, int]
"""The fields of a `StageStats`, as a tuple because that is several times cheaper to send."""


class _Borrowed(threading.local):
    seconds = 0.0


BORROWED = _Borrowed()
"""The time that this thread has spent, inside one stage, on inline actors' requests, which time themselves."""


@dataclasses.dataclass(slots=True)
class StageStats:
    """One stage's totals. `first_s` is the part of `own_s` spent on first items, which compile."""

    items_in: int = 0
    items_out: int = 0
    own_s: float = 0.0
    first_s: float = 0.0
    held: int = 0

    def count_input(self) -> None:
        if self.items_in == 1:
            self.first_s = self.own_s
        self.items_in += 1

    @property
    def steady_s(self) -> float:
        """Own time without the first item."""
        return self.own_s - self.first_s
