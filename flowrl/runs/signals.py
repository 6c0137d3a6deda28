"""Holds SIGINT and SIGTERM back until a run is between two items."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, Self

CLOSE_DEADLINE_S = 10.0


class DeferredSignals:
    """Inside the block, a first signal only sets `received`. A second SIGINT interrupts at once."""

    def __init__(self, *numbers: signal.Signals) -> None:
        self.received: signal.Signals | None = None
        self._numbers = numbers
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                if signal.getsignal(number) is not None:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exc_info: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def raise_received(self) -> None:
        """Does what the signal would have done to a Python program, if one came."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    @contextlib.contextmanager
    def exit_deadline(self) -> Iterator[None]:
        """After SIGTERM, ends the process if the block takes too long.

        A scheduler signals all of a job's processes at once. Closing actors would then wait a minute for a Ray
        that is gone, and Ray would end this process with status 1.
        """
        timer = threading.Timer(CLOSE_DEADLINE_S, os._exit, (128 + signal.SIGTERM,))
        if self.received == signal.SIGTERM:
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _note(self, number: int, frame: types.FrameType | None) -> None:
        if self.received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)
