"""Notices that Ray itself has died. Ray would leave calls waiting, and later end the driver with no exception."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from flowrl.errors import ConfigError, FlowrlError
from flowrl.runtime.address import check_answers

CHECK_EVERY_S = 1.0
RECONNECT_VARIABLE = "RAY_gcs_rpc_server_reconnect_timeout_s"
"""How long Ray waits for a head to come back, before it ends a node or a driver."""


class RayLostError(FlowrlError):
    """A process that Ray cannot do without has died, so no actor can be reached or replaced."""


@dataclasses.dataclass
class Server:
    """One of Ray's own processes.

    Attributes:
        may_return: Whether it can be restarted, as the head of a fault-tolerant cluster is.
    """

    name: str
    address: str
    may_return: bool = False
    silent_since: float | None = None


def patience_s() -> float:
    """How long a server may be silent. The rest of Ray's own wait is left for saving."""
    return float(os.environ.get(RECONNECT_VARIABLE, 60)) * 2 / 3


class Health:
    """Asks Ray's servers whether they are there, on a thread, and calls `on_lost` with the reason once one is not."""

    def __init__(self, servers: Sequence[Server], patience_s: float, on_lost: Callable[[str], None]) -> None:
        self._servers = servers
        self._patience_s = patience_s
        self._on_lost = on_lost
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="flowrl ray health", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop.set()
        self._thread.join()

    def check(self) -> None:
        """Asks each server now."""
        for server in self._servers:
            asked_at = time.monotonic()
            try:
                check_answers(server.address)
            except ConfigError as error:
                server.silent_since = since = server.silent_since or asked_at
                if isinstance(error.__context__, ConnectionRefusedError) and not server.may_return:
                    self._lose(f"{server.name} has ended")
                elif asked_at - since >= self._patience_s:
                    self._lose(f"{server.name} has not answered at {server.address} for {self._patience_s:.0f} s")
            else:
                server.silent_since = None

    def _lose(self, reason: str) -> None:
        if not self._stop.is_set():
            self._stop.set()
            self._on_lost(reason)

    def _watch(self) -> None:
        while not self._stop.wait(CHECK_EVERY_S):
            self.check()
