"""Calls code that may never return."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

from flowrl.errors import FlowrlError

T = TypeVar("T")


class DeadlineError(FlowrlError):
    """A call has not returned in time."""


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
