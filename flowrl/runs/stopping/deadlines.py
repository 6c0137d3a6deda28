"""Calls code that may never return."""

from __future__ import annotations

import concurrent.futures
import math
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from flowrl.errors import FlowrlError
from flowrl.runs.stopping.signals import NUDGE

T = TypeVar("T")


class DeadlineError(FlowrlError):
    """A call has not returned in time."""


class _Overdue(BaseException):
    """It is no `Exception`, so that users' code does not catch it."""


def within_on_this_thread(timeout_s: float, function: Callable[[], T]) -> T:
    """`within` for code whose result may depend on its thread, as with thread-local data or an SQLite connection.

    Only the main thread can be interrupted. Any other tries `within` first, and calls `function` if that raises.
    """
    if threading.current_thread() is not threading.main_thread():
        try:
            return within(timeout_s, function)
        except DeadlineError:
            raise
        except Exception:
            return function()

    def on_nudge(number: int, frame: FrameType | None) -> None:
        if callable(previous):
            previous(number, frame)
        if time.monotonic() >= deadline:
            raise _Overdue

    deadline, previous = time.monotonic() + timeout_s, signal.getsignal(NUDGE)
    timer = threading.Timer(timeout_s, signal.pthread_kill, (threading.get_ident(), NUDGE))
    signal.signal(NUDGE, on_nudge)
    try:
        timer.start()
        return function()
    except _Overdue:
        raise DeadlineError(f"no answer within {timeout_s:g} s") from None
    finally:
        deadline = math.inf
        timer.cancel()
        timer.join()
        signal.signal(NUDGE, previous)


def within(timeout_s: float, function: Callable[[], T]) -> T:
    """Returns or raises what `function` does. After `timeout_s` it raises `DeadlineError`, and the call goes on."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    # Not a pool's thread, since Python waits for those at exit.
    threading.Thread(target=call, name="flowrl-save", daemon=True).start()
    if not concurrent.futures.wait([outcome], timeout_s).done:
        raise DeadlineError(f"no answer within {timeout_s:g} s")
    return outcome.result()
