"""Holds a signal back until a run that its caller steps through is between two items."""

from __future__ import annotations

import signal
import threading
import types
from collections.abc import Callable
from typing import Self, TypeAlias

NUDGE = signal.SIGIO
"""Interrupts a blocking call, as only a real signal does. Nothing else uses this one."""

Handler: TypeAlias = Callable[[int, types.FrameType | None], object] | int | None


def exception_for(number: signal.Signals) -> BaseException:
    """What ends a Python program as that signal would, with the status that a shell expects."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class DeferredSignals:
    """Inside the block, a first signal only sets `received`. A second SIGINT interrupts at once."""

    def __init__(self, *numbers: signal.Signals) -> None:
        self.received: signal.Signals | None = None
        self._numbers = numbers
        self._previous: dict[signal.Signals, Handler] = {}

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
        if self.received is not None:
            raise exception_for(self.received)

    def _note(self, number: int, frame: types.FrameType | None) -> None:
        if self.received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)
