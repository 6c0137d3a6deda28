"""Keeps a private Ray alive through a signal to the whole job, so that the driver can still save what actors hold.

A process group of their own would not do, because Slurm and systemd signal every process of a job. So Ray's
processes start with these signals blocked, and the driver ends them.
"""

from __future__ import annotations

import functools
import os
import signal
import threading

from flowrl.runtime.embedded.reaper import MARK

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)  # Ray blocks SIGINT itself.


def shield_children() -> None:
    """Blocks the signals on this thread, and so in every process that it starts."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def unshield_children() -> None:
    """In an actor of a private Ray, lets the processes that users' code starts be terminated as usual.

    Called on the main thread, it leaves the actor itself shielded.
    """
    if MARK not in os.environ:
        return
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, frame: None)  # Unlike SIG_IGN, a handler ends at an exec.
                signal.siginterrupt(number, False)
                os.register_at_fork(after_in_child=functools.partial(signal.signal, number, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
