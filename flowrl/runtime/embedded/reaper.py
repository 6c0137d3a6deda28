"""Ends processes that would outlive the driver, and a driver that can no longer end itself.

This file also runs as a script, in a process that watches the driver. To start quickly, it loads psutil only once
it has something to end.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import NoReturn

MARK = "FLOWRL_PRIVATE_RAY"
"""A variable that each process of a private Ray inherits, so that it can be found after its parent has died."""

STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})

ECHO_S = 0.3
"""A signal this soon after the first is the same request: `timeout` and `uv run` pass on one that the group got."""

STOPPING, NOT_STOPPING = 0, 255
"""What a driver tells its guard. Any other byte is a signal's number."""

SILENCE_S, SILENCE_AFTER_SECOND_S = 15.0, 1.0
"""How long a guard lets a driver that was told to stop go without running any Python."""

_POLL_S = 0.2
_SHOW_CURSOR = "\x1b[?25h"


def is_second(number: int, since_first_s: float) -> bool:
    """Whether a further signal means "end at once". A closing terminal sends SIGHUP several times by itself."""
    return number != signal.SIGHUP and since_first_s > ECHO_S


@contextlib.contextmanager
def reaping(mark: str) -> Iterator[None]:
    """Kills the processes that have this `MARK` when the block ends, or when this process dies inside it."""
    with _watcher("reap", mark, stdin=subprocess.DEVNULL):
        try:
            yield
        finally:
            _kill_marked(mark)


def guarding(channel: int, numbers: Collection[int]) -> contextlib.AbstractContextManager[None]:
    """Kills this process if, after one of these signals, compiled code keeps all its threads from running.

    Args:
        channel: A socket on which the guard gets signals' numbers, which it sends back, and signs of life.
        numbers: The signals after which it expects those signs.
    """
    return _watcher("guard", str(time.time()), *(str(int(number)) for number in numbers), stdin=channel)


def exit_now(status: int, since: float) -> NoReturn:
    """Ends this process, and those that it has started since a time of day, with no clean-up that could hang."""
    try:
        flushing = threading.Thread(target=_leave_terminal, daemon=True)  # A full pipe would block it.
        flushing.start()
        flushing.join(0.2)
    finally:
        try:
            _kill_descendants(os.getpid(), since)
        finally:
            os._exit(status)


def _leave_terminal() -> None:
    with contextlib.suppress(OSError, ValueError):
        print(_SHOW_CURSOR if sys.stdout.isatty() else "", end="", flush=True)  # The live display hides it.


def _kill_descendants(pid: int, since: float) -> None:
    """Kills what a process has started since a time of day, such as an inline env's simulator."""
    import psutil

    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            # A creation time counts from the boot, which is known only to the second.
            if child.create_time() > since - 1 and __file__ not in child.cmdline():
                child.kill()


@contextlib.contextmanager
def _watcher(job: str, *arguments: str, stdin: int) -> Iterator[None]:
    command = [sys.executable, "-P", __file__, job, str(os.getpid()), *arguments]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # It inherits this. Slurm signals every process.
    try:
        watcher = subprocess.Popen(command, stdin=stdin, stdout=subprocess.DEVNULL, start_new_session=True)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        yield
    finally:
        watcher.kill()
        watcher.wait()


def _kill_marked(mark: str) -> None:
    import psutil

    deadline = time.monotonic() + 5  # One that waits for a disk cannot be killed.
    killed: set[psutil.Process] = set()
    while time.monotonic() < deadline:  # Again, because one may have forked meanwhile.
        dying = set()
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE and (
                    process in killed or process.environ().get(MARK) == mark
                ):
                    process.kill()
                    dying.add(process)
        if not (killed := dying):
            return
        time.sleep(0.01)


def _reap(driver: int, mark: str) -> None:
    while os.getppid() == driver:
        time.sleep(_POLL_S)
    _kill_marked(mark)


def _guard(driver: int, since: float, numbers: Collection[int]) -> None:
    first_at: float | None = None
    heard_at, limit_s = 0.0, SILENCE_S
    while os.getppid() == driver:
        if select.select([0], [], [], _POLL_S)[0]:
            if not (data := os.read(0, 256)):
                return
            now = time.monotonic()
            for byte in data:
                if byte == STOPPING:
                    heard_at = now
                elif byte == NOT_STOPPING:
                    first_at, limit_s = None, SILENCE_S
                else:
                    os.write(0, bytes([byte]))
                    if byte in numbers and first_at is None:
                        first_at = heard_at = now
                    elif byte in numbers and first_at is not None and is_second(byte, now - first_at):
                        heard_at, limit_s = now, SILENCE_AFTER_SECOND_S
        elif first_at is not None and time.monotonic() - heard_at > limit_s:
            with contextlib.suppress(OSError):
                os.write(2, b"flowrl: error: compiled code hangs and holds Python's lock, so nothing more is saved\n")
            _kill_descendants(driver, since)
            os.kill(driver, signal.SIGKILL)
            return


if __name__ == "__main__":
    if sys.argv[1] == "reap":
        _reap(int(sys.argv[2]), sys.argv[3])
    else:
        with contextlib.suppress(ConnectionError):  # The driver has ended.
            _guard(int(sys.argv[2]), float(sys.argv[3]), [int(number) for number in sys.argv[4:]])
