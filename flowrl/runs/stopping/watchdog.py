"""Ends a run in bounded time once a signal has come or Ray is lost, whatever its main thread is doing.

Each means is used only if the one before it fails:

1. The main thread sees `requested`, and stops by itself.
2. A thread that watches it raises `CutOff` in it.
3. That thread parks the main one, saves in its place, and ends the process.
4. A guard process kills this one. That is needed only if compiled code never lets go of the GIL.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import ClassVar, NoReturn

from flowrl.runs.stopping.signals import NUDGE, Handler, exception_for, is_unhandled
from flowrl.runtime.embedded import reaper
from flowrl.runtime.health import RayLostError
from flowrl.runtime.session import SESSION

logger = logging.getLogger("flowrl")

UNWIND_S = 3.0
"""How long the main thread gets to obey a `CutOff`, or a second Ctrl-C."""

_RESCUE_S = 5.0
_TICK_S, _IDLE_TICK_S = 0.05, 0.5


class CutOff(BaseException):
    """Raised in code that has outstayed its time. It is no `Exception`, so that users' code does not catch it."""


@dataclasses.dataclass
class _Attempt:
    limit_s: float
    unwind_s: float
    busy: Callable[[FrameType | None], bool]
    rescue: Callable[[FrameType | None], None] | None
    began_at: float = dataclasses.field(default_factory=time.monotonic)
    overdue_at: float | None = None
    cut: bool = False


class Stop:
    """Whether a run has been told to stop, and the time limits that then apply. `stopping()` makes one.

    Attributes:
        requested: Whether a signal has come, or Ray is lost.
        received: The first signal.
        needs_ray: Set this to make the loss of Ray a request to stop.
    """

    active: ClassVar[Stop | None] = None

    def __init__(self, *, owns_process: bool) -> None:
        self.requested = False
        self.received: signal.Signals | None = None
        self.needs_ray = False
        self._owns_process = owns_process
        self._interactive = hasattr(sys, "ps1")  # Ctrl-C must not take a notebook's kernel, however late it is obeyed.
        self._lost: str | None = None
        self._requested_at = 0.0
        self._handled_at: float | None = None
        self._exit_at = float("inf")
        self._attempt: _Attempt | None = None
        self._taken_over = self._closed = False
        self._previous: dict[signal.Signals, Handler] = {}
        self._previous_wakeup = -1
        self._since = time.time()

    @property
    def waited_s(self) -> float:
        """The time since the request."""
        return time.monotonic() - self._requested_at if self.requested else 0.0

    def attempt(
        self,
        work: Callable[[], object],
        *,
        limit_s: float,
        unwind_s: float = UNWIND_S,
        busy: Callable[[FrameType | None], bool] = lambda frame: False,
        rescue: Callable[[FrameType | None], None] | None = None,
    ) -> CutOff | None:
        """Calls `work`, which has no time limit until a stop is requested. Returns the `CutOff`, if one ended it.

        Args:
            work: What may hang.
            limit_s: Its time, from the request or from its own start, whichever is later.
            unwind_s: The time after that until the process is ended.
            busy: Given the main thread's frame, says whether that does something which must not be cut off yet.
                Given None, it says the same of `rescue`.
            rescue: Called on another thread, with the main one's frame, before the process is ended.
        """
        outer = self._attempt
        try:
            self._attempt = _Attempt(limit_s, unwind_s, busy, rescue)
            work()
        except CutOff as cut:
            return cut
        finally:
            self._attempt = outer
        return None

    def raise_requested(self) -> None:
        """Does what the signal would have done to a Python program, or raises `RayLostError`."""
        if self.received is not None:
            raise exception_for(self.received)
        if self._lost is not None:
            raise RayLostError(self._lost)

    def claim_signals(self) -> None:
        """Installs the handlers again. Some simulators install their own when they start."""
        for number in self._previous:
            signal.signal(number, self._on_nudge if number == NUDGE else self._on_signal)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Takes the signals, and watches the main thread, which must be the caller."""
        handlers = {number: signal.getsignal(number) for number in (*reaper.STOP_SIGNALS, NUDGE)}
        if not is_unhandled(signal.SIGHUP):  # As under nohup, it is not meant to end the program.
            del handlers[signal.SIGHUP]
        self._previous = {number: handler for number, handler in handlers.items() if handler is not None}
        fatal = self._previous.keys() - {NUDGE} - ({signal.SIGINT} if self._interactive else set())
        channel, guards_end = socket.socketpair()
        with channel, guards_end, reaper.guarding(guards_end.fileno(), fatal):
            channel.setblocking(False)
            thread = threading.Thread(target=self._watch, args=(channel,), name="flowrl stop", daemon=True)
            # Python writes each signal's number there at once. Its handlers wait until compiled code returns.
            self._previous_wakeup = signal.set_wakeup_fd(channel.fileno(), warn_on_full_buffer=False)
            thread.start()
            hook = sys.unraisablehook
            try:
                sys.unraisablehook = functools.partial(self._on_unraisable, hook)
                Stop.active = self
                self.claim_signals()
                yield
            finally:
                self._closed, sys.unraisablehook = True, hook
                guards_end.send(bytes([reaper.STOPPING]))  # Wakes the thread.
                thread.join()
                self.give_back_signals()
                if self._owns_process and self.requested:  # Users' threads and exit hooks may hang as well.
                    timer = threading.Timer(_RESCUE_S, self._exit)
                    timer.daemon = True
                    timer.start()

    def give_back_signals(self) -> None:
        """Restores the handlers. A forked child needs that too, or a signal to it would stop this run."""
        Stop.active = None
        signal.set_wakeup_fd(self._previous_wakeup)
        while self._previous:
            signal.signal(*self._previous.popitem())

    @contextlib.contextmanager
    def without_limit(self) -> Iterator[None]:
        """Lifts the limit of the attempt under way, for a block that sets its own."""
        outer, self._attempt = self._attempt, None
        try:
            yield
        finally:
            if outer is not None:  # So that the block's own error has time to get out.
                outer.began_at, outer.overdue_at = time.monotonic() + UNWIND_S, None
            self._attempt = outer

    def _request(self, number: int | None) -> None:
        if number is not None and self.received is None:
            self.received = signal.Signals(number)
        if not self.requested:
            self._requested_at = time.monotonic()
            self.requested = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._request(number)
        if self._handled_at is None:
            self._handled_at = time.monotonic()
        elif self._interrupts(number) and reaper.is_second(number, time.monotonic() - self._handled_at):
            raise KeyboardInterrupt

    def _interrupts(self, number: int | None) -> bool:
        """Whether the signal is left to the caller, whose program may want to go on."""
        return number == signal.SIGINT and not self._owns_process and not self._taken_over

    def _on_nudge(self, number: int, frame: FrameType | None) -> None:
        while self._taken_over:
            time.sleep(1)
        attempt = self._attempt
        if attempt is not None and attempt.overdue_at is not None and not attempt.cut and not attempt.busy(frame):
            attempt.cut = True
            raise CutOff

    def _on_unraisable(self, hook: Callable[[sys.UnraisableHookArgs], object], error: sys.UnraisableHookArgs) -> None:
        """Python drops a `CutOff` that strikes in a finalizer or in JAX's callback for garbage, so it is sent again."""
        if not isinstance(error.exc_value, CutOff):
            hook(error)
        elif self._attempt is not None:
            self._attempt.cut = False

    def _watch(self, channel: socket.socket) -> None:
        first_at: float | None = None
        while not self._closed:
            for number in self._signals_from(channel):
                self._request(number)
                first_at = first_at or time.monotonic()
                if reaper.is_second(number, time.monotonic() - first_at):
                    if not self._interrupts(number):
                        self._exit()
                    self._exit_at = min(self._exit_at, time.monotonic() + UNWIND_S)
            if self.needs_ray and self._lost is None and SESSION.lost is not None:
                self._lost = SESSION.lost
                self._request(None)
            if self.requested:
                _tell_guard(channel, reaper.STOPPING)
                self._enforce()

    def _signals_from(self, channel: socket.socket) -> Iterator[int]:
        poller = select.poll()
        poller.register(channel, select.POLLIN)
        if not poller.poll(1000 * (_TICK_S if self.requested else _IDLE_TICK_S)):
            return
        for number in channel.recv(256).replace(bytes([reaper.STOPPING]), b""):
            if signal.getsignal(number) == self._on_signal:
                yield number
            elif number != NUDGE:  # It belongs to someone else, such as a debugger or an event loop.
                _tell_guard(channel, reaper.NOT_STOPPING)
                with contextlib.suppress(OSError):
                    os.write(self._previous_wakeup, bytes([number]))

    def _enforce(self) -> None:
        now, attempt, main = time.monotonic(), self._attempt, threading.main_thread().ident or 0
        may_exit = not self._interactive or self.received in (signal.SIGTERM, signal.SIGHUP)
        if now > self._exit_at and may_exit:
            self._exit()
        if attempt is None or now < max(attempt.began_at, self._requested_at) + attempt.limit_s:
            return
        frame = sys._current_frames().get(main)
        if not attempt.cut and not self._taken_over and attempt.busy(frame):
            attempt.overdue_at = None
        elif self._taken_over:
            if attempt.busy(None):
                self._exit_at = now + _RESCUE_S
        else:
            attempt.overdue_at = attempt.overdue_at or now
            # In a user's program, ending the process over Ctrl-C takes a second one.
            if may_exit and not self._interrupts(self.received) and now > attempt.overdue_at + attempt.unwind_s:
                self._taken_over, self._exit_at = True, now + _RESCUE_S
                signal.pthread_kill(main, NUDGE)
                threading.Thread(target=self._rescue, args=(attempt, frame), name="flowrl rescue", daemon=True).start()
            elif not attempt.cut:
                signal.pthread_kill(main, NUDGE)

    def _rescue(self, attempt: _Attempt, frame: FrameType | None) -> None:
        try:
            if attempt.rescue is not None:
                attempt.rescue(frame)
        except Exception as error:
            logger.error("%s", error)
        finally:
            where = "" if frame is None else f" at {frame.f_code.co_filename}, line {frame.f_lineno}"
            logger.error("%s", self._lost or f"the program still hangs{where}, so it is ended without closing")
            self._exit()

    def _exit(self) -> NoReturn:
        reaper.exit_now(1 if self.received is None else 128 + self.received, self._since)


@contextlib.contextmanager
def stopping(*, owns_process: bool = False) -> Iterator[Stop]:
    """Inside the block SIGINT, SIGTERM and SIGHUP only request a stop, which takes its course when the block ends.

    A second signal ends the process. Blocks may be nested. Off the main thread, no signal is seen.

    Args:
        owns_process: Whether the block is the whole program, so that nobody could catch a `KeyboardInterrupt`.
    """
    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is not threading.main_thread():
            stop = Stop(owns_process=False)
        elif Stop.active is not None:
            cleanup.enter_context((stop := Stop.active).without_limit())
        else:
            cleanup.enter_context((stop := Stop(owns_process=owns_process)).watching())
        with contextlib.suppress(CutOff):  # It can strike just as an attempt returns.
            yield stop
    stop.raise_requested()


def _tell_guard(channel: socket.socket, byte: int) -> None:
    with contextlib.suppress(OSError):
        channel.send(bytes([byte]))


def _after_fork() -> None:
    if Stop.active is not None:
        Stop.active.give_back_signals()


os.register_at_fork(after_in_child=_after_fork)
