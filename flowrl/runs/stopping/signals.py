"""Holds a signal back until a run that its caller steps through is between two items."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Self, TypeAlias

from flowrl.runtime.embedded.reaper import is_second

NUDGE = signal.SIGIO
"""Interrupts a blocking call, as only a real signal does. Nothing else uses this one."""

Handler: TypeAlias = Callable[[int, types.FrameType | None], object] | int | None

_TERMINATING = (signal.SIGTERM, signal.SIGHUP)
_saves: list[Callable[[], object]] = []


def exception_for(number: signal.Signals) -> BaseException:
    """What ends a Python program as that signal would, with the status that a shell expects."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def is_unhandled(number: signal.Signals) -> bool:
    """Whether the user's program neither ignores the signal nor has a handler for it."""
    return signal.getsignal(number) in (signal.SIG_DFL, _save_and_exit)


@contextlib.contextmanager
def saving_at_termination(save: Callable[[], object]) -> Iterator[None]:
    """Inside the block, a SIGTERM or SIGHUP that nobody else handles calls `save`, and raises `SystemExit`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _saves.append(save)
    _replace_handlers(signal.SIG_DFL, _save_and_exit)
    try:
        yield
    finally:
        _saves[:] = [other for other in _saves if other is not save]
        if not _saves and threading.current_thread() is threading.main_thread():
            _replace_handlers(_save_and_exit, signal.SIG_DFL)


def _replace_handlers(old: Handler, new: Handler) -> None:
    for number in _TERMINATING:
        if signal.getsignal(number) is old:
            signal.signal(number, new)


def _save_and_exit(number: int, frame: types.FrameType | None) -> None:
    def on_another(another: int, frame: types.FrameType | None) -> None:
        if is_second(another, time.monotonic() - began_at):  # It does not wait for the save.
            _replace_handlers(on_another, signal.SIG_DFL)
            signal.raise_signal(another)

    began_at, saves = time.monotonic(), list(_saves)
    _replace_handlers(_save_and_exit, on_another)
    try:
        for save in saves:
            save()
    finally:
        _replace_handlers(on_another, signal.SIG_DFL)
    if not saves:
        signal.raise_signal(number)
    raise exception_for(signal.Signals(number))


class DeferredSignals:
    """Inside the block, a first Ctrl-C, or a first signal that saves, only sets `received`. A second interrupts."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._received_at = 0.0
        self._previous: dict[signal.Signals, Handler] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            saving = [number for number in _TERMINATING if _saves and signal.getsignal(number) is _save_and_exit]
            for number in (signal.SIGINT, *saving):
                if signal.getsignal(number) is not None:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exc_info: object) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            closed = handler is _save_and_exit and not _saves  # The run may have closed inside the block.
            signal.signal(number, signal.SIG_DFL if closed else handler)

    def raise_received(self) -> None:
        """Does what the signal would have done outside the block, if one came."""
        if self.received is not None:
            if self.received in _TERMINATING:
                signal.raise_signal(self.received)
            raise exception_for(self.received)

    def _note(self, number: int, frame: types.FrameType | None) -> None:
        if self.received is None:
            self._received_at = time.monotonic()
        elif number == signal.SIGINT or is_second(number, time.monotonic() - self._received_at):
            raise exception_for(signal.Signals(number))
        self.received = signal.Signals(number)


os.register_at_fork(after_in_child=_saves.clear)
