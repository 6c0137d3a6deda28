"""This process's one connection to Ray: embedded, attached to a cluster, or the user's own."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import secrets
import threading
import warnings
import weakref
from typing import Protocol

from flowrl.errors import ActorLostError, ConfigError, FlowrlError
from flowrl.limits import usable_cpus
from flowrl.runtime import ray_compat
from flowrl.runtime.address import check_answers, is_loopback, job_address, same_address, split_address
from flowrl.runtime.embedded.reaper import MARK, reaping
from flowrl.runtime.embedded.shielding import shield_children
from flowrl.runtime.health import RECONNECT_VARIABLE, Health, RayLostError, Server, patience_s
from flowrl.runtime.silence import CUT_OFF_S, SILENCE, NodeWatch, raylet_address

logger = logging.getLogger("flowrl")

_TIME_TO_SAVE_S = 600
"""How much longer than usual Ray lets a driver live that has lost the head."""

_LOST_SHUTDOWN_S = 3.0


class Dependent(Protocol):
    """Something whose calls would wait for ever once Ray is lost, or its node is cut off."""

    node: str | None
    gone: bool
    label: str

    def give_up(self, error: BaseException) -> None: ...


class Session:
    """Connects for the first user and disconnects after the last. A Ray that the user started is left up.

    Attributes:
        lost: Why Ray can no longer be used, once one of its own processes has died.
    """

    def __init__(self) -> None:
        self.embedded = False
        self.lost: str | None = None
        self._users = 0
        self._owns_connection = False
        self._address: str | None = None
        self._health: Health | None = None
        self._dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        self._warned_of_variable = False
        self._cleanup = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._dependents_lock = threading.Lock()

    def acquire(self, address: str | None) -> None:
        with self._lock:
            if self._users == 0:
                try:
                    self._connect(address)
                except BaseException:
                    self._disconnect()
                    raise
            elif address not in (None, self._address) and self._owns_connection:
                current = self._address or "a Ray of its own"
                raise ConfigError(f"cannot attach to {address}: this process is already using {current}")
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._disconnect()

    def add_dependent(self, dependent: Dependent) -> None:
        """Has it told when Ray is lost. Raises `RayLostError` if that has happened."""
        with self._dependents_lock:
            self._dependents.add(dependent)
        self.raise_if_lost()

    def raise_if_lost(self, *, ask: bool = False) -> None:
        """Raises `RayLostError` if Ray is known to be lost. With `ask`, it first asks Ray's servers."""
        if ask and self.lost is None and (health := self._health) is not None:
            health.check()
        if self.lost is not None:
            raise RayLostError(self.lost)

    def _lose(self, reason: str) -> None:
        self.lost = f"Ray is lost: {reason}, so the run cannot go on"
        for dependent in self._listed_dependents():
            dependent.give_up(RayLostError(self.lost))

    def _cut_off(self, node: str, address: str) -> None:
        cause = f"its node, {split_address(address)[0]}, has not answered for {CUT_OFF_S:g} s"
        for dependent in self._listed_dependents():
            if dependent.node == node:
                dependent.give_up(ActorLostError(f"{dependent.label} was lost ({cause})"))

    def _nodes_in_use(self) -> set[str]:
        return {one.node for one in self._listed_dependents() if one.node is not None and not one.gone}

    def _listed_dependents(self) -> list[Dependent]:
        with self._dependents_lock:
            return list(self._dependents)

    def _disconnect(self) -> None:
        try:
            self._cleanup.close()
        finally:
            self.lost = self._health = None

    def _connect(self, address: str | None) -> None:
        self._cleanup.enter_context(ray_compat.environment(ray_compat.QUIET))
        import ray

        self._owns_connection = not ray.is_initialized()
        patience = patience_s()
        if self._owns_connection:
            self._address = address or job_address()
            self._start(self._address)
        elif ray_compat.in_actor():  # Its host has set `embedded` as its driver has it.
            return
        else:
            connected = ray.get_runtime_context().gcs_address
            if address is not None and address != "auto" and not same_address(address, connected):
                raise ConfigError(f"cannot attach to {address}: ray.init() has connected to {connected}")
            self.embedded = False
        servers = self._servers()
        self._health = self._cleanup.enter_context(Health(servers, patience, self._lose))
        if not self.embedded:
            head_answers = functools.partial(SILENCE.ask, servers[0].address)
            self._cleanup.enter_context(NodeWatch(self._nodes_in_use, head_answers, self._cut_off))

    def _servers(self) -> list[Server]:
        import ray

        context = ray.get_runtime_context()
        own = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        head = "its GCS server" if self.embedded else "the cluster's head"
        return [
            Server(head, context.gcs_address, may_return=not self.embedded),
            Server("the raylet of the driver's node", raylet_address(own)),
        ]

    def _start(self, address: str | None) -> None:
        self.embedded = address is None
        with contextlib.ExitStack() as during_start:
            if address is None:
                self._warn_of_variable()
                self._cleanup.enter_context(ray_compat.loopback_only())
                self._cleanup.enter_context(reaping(mark := secrets.token_hex(16)))
                during_start.enter_context(ray_compat.marking_processes({MARK: mark}))
                during_start.enter_context(ray_compat.without_dashboard())
                during_start.enter_context(ray_compat.without_autoscaler())
            elif address != "auto":
                check_answers(address)
                if is_loopback(address):
                    during_start.enter_context(ray_compat.keeping_loopback_address())
            reconnect_s = round(patience_s()) + _TIME_TO_SAVE_S
            during_start.enter_context(ray_compat.environment({RECONNECT_VARIABLE: str(reconnect_s)}))
            # Ray's processes are forked only to exec at once, which JAX's threads cannot disturb.
            during_start.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
            during_start.enter_context(ray_compat.without_crash_handler())
            self._init_on_own_thread(address)
        self._cleanup.enter_context(ray_compat.logging_ray_notices())

    def _warn_of_variable(self) -> None:
        if (named := os.environ.get("RAY_ADDRESS")) not in (None, "", "local") and not self._warned_of_variable:
            self._warned_of_variable = True
            logger.warning(
                "RAY_ADDRESS=%s is not used outside a Ray job, so this run starts a private Ray; "
                "to join a cluster, give --address, or address= in Python",
                named,
            )

    def _init_on_own_thread(self, address: str | None) -> None:
        """Ray's processes die with the thread that started them, so that thread must outlive the caller's."""
        import ray

        errors: list[Exception] = []
        started, stop = threading.Event(), threading.Event()

        def hold() -> None:
            shield_children()
            try:
                if address is None:
                    ray_compat.init_private(usable_cpus())
                else:
                    ray.init(address=address, logging_level=logging.ERROR)
            except Exception as error:
                errors.append(error)
            started.set()
            stop.wait()

        def shut_down() -> None:
            started.wait()
            try:
                if self.lost is None:
                    ray.shutdown(wait_for_processes=True)
                else:  # It may wait for the process that has died.
                    leaving = threading.Thread(target=ray.shutdown, name="flowrl ray shutdown", daemon=True)
                    leaving.start()
                    leaving.join(_LOST_SHUTDOWN_S)
            finally:
                stop.set()
                thread.join()

        thread = threading.Thread(target=hold, name="flowrl ray", daemon=True)
        thread.start()
        self._cleanup.callback(shut_down)
        if address is None:
            _wait_through_interrupts(started)  # Leaving now would lift the settings that keep this Ray private.
        started.wait()
        if errors:
            doing = "start Ray" if address is None else f"attach to the Ray cluster at {address}"
            hint = "" if address is None else " (the driver must run on one of its nodes, with its token)"
            raise FlowrlError(f"could not {doing}{hint}: {errors[0]}") from errors[0]


SESSION = Session()


def _wait_through_interrupts(event: threading.Event) -> None:
    """Raises what a signal handler raised meanwhile, but only once the event is set."""
    interrupt = None
    while not event.is_set():
        try:
            event.wait()
        except BaseException as error:
            interrupt = error
    if interrupt is not None:
        raise interrupt
