"""Ends embedded Ray's helper processes if the driver is killed. Run as a script, it needs only the standard library.

Ray's servers die with the driver, but the raylet's agents then spend a minute trying to report that.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator


@contextlib.contextmanager
def reaping(pids: Iterable[int]) -> Iterator[None]:
    """Kills these processes if this one ends inside the block. Without pidfds, as on macOS, it does nothing."""
    with contextlib.ExitStack() as cleanup:
        handles = []  # Unlike a process id, a pidfd never comes to mean another process.
        for pid in (os.getpid(), *pids):
            with contextlib.suppress(AttributeError, OSError):
                handles.append(os.pidfd_open(pid))
                cleanup.callback(os.close, handles[-1])
            if not handles:
                break
        if handles:
            command = [sys.executable, "-I", "-S", __file__, *map(str, handles)]
            quiet = subprocess.DEVNULL
            reaper = subprocess.Popen(
                command, pass_fds=handles, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
            )
            cleanup.callback(reaper.wait)
            cleanup.callback(reaper.kill)
        yield


def _reap(driver: int, *others: int) -> None:
    watch = select.poll()
    watch.register(driver, select.POLLIN)
    watch.poll()
    for handle in others:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)


if __name__ == "__main__":
    _reap(*map(int, sys.argv[1:]))
