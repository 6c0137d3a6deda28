"""What lives on each actor of a `LearnerGroup`."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax

from flowrl.batch import Batch
from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.failure import RowsLostError
from flowrl.errors import NonFiniteError
from flowrl.learning.devices import is_accelerator
from flowrl.learning.group.devices import GroupDevices
from flowrl.learning.group.rows import Rows
from flowrl.learning.learner import Learner
from flowrl.learning.updates.update import TargetRule
from flowrl.policies.jax_compat import bind_cpu_collectives
from flowrl.policies.weights import Params, Weights
from flowrl.runtime.locality import LOOPBACK, own_host
from flowrl.trees import State, Tree

logger = logging.getLogger("flowrl")

JOIN_TIMEOUT_S = 30
"""How long members that have all started may take to reach one another."""

HEARTBEAT_TIMEOUT_S = 30
"""After one member has been silent for this long, JAX ends the others' processes."""


class Trained(NamedTuple):
    """The first member's answer to a batch.

    Attributes:
        weights: None if the batch made no update.
        state: Now and then, all that a new group needs to go on from here.
        error: Why there are no metrics and outputs.
    """

    metrics: dict[str, float]
    outputs: dict[str, Tree]
    weights: Weights | None = None
    state: State = None
    error: NonFiniteError | RowsLostError | None = None


class _Replica(Learner):
    """One process's copy of the learner. The normalizers are the driver's, and come with each batch."""

    def start_on(self, group: GroupDevices) -> None:
        self._devices = group.for_updates(whole_batches=self.policy.model.stateful)
        self.start()
        self._initialize(0)

    def use_scales(self, scales: Params) -> None:
        self._scales = dict(scales)


class GroupMember:
    """Joins the other members, and then makes every update together with them."""

    def __init__(self, index: int, restart: int) -> None:
        self._index = index
        self._has_joined = False

    def address(self) -> str:
        """Where this member could run the coordinator."""
        host = own_host()
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return f"[{host}]:{probe.getsockname()[1]}" if ":" in host else f"{host}:{probe.getsockname()[1]}"

    def join(self, coordinator: str, count: int, num_devices: int | None, settings: Shared) -> bool:
        """Returns whether it trains on accelerators.

        `settings` are the arguments of a `Learner`. Unpacking them may start JAX, so that waits until now.
        """
        _set_routes(host := own_host(), coordinator)
        jax.distributed.initialize(
            coordinator,
            count,
            self._index,
            cluster_detection_method="deactivate",
            initialization_timeout=JOIN_TIMEOUT_S,
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_S,
            coordinator_bind_address=coordinator,
        )
        self._has_joined = True
        with _starting_patient_threads():
            bind_cpu_collectives(host)
        self._group = GroupDevices(num_devices)
        # The first collective connects the members, within a time limit that a long compilation could miss.
        with _without_output():
            self.is_linked()
        level = logger.level
        logger.setLevel(logging.ERROR)  # The driver has given the warnings of a start, and one member gives the rest.
        self._learner = _Replica(**settings.get())
        self._learner.start_on(self._group)
        if self._index == 0:
            logger.setLevel(level)
        return is_accelerator(self._group.own[0])

    def is_linked(self) -> bool:
        """Returns True once all members have called it, and raises if it cannot reach one."""
        return self._group.all_agree(True)

    def restore(self, state: Shared, target_rule: TargetRule | None) -> None:
        self._learner.set_state(state.get())
        if target_rule is not None:
            self._learner.keep_target(every_updates=target_rule.every_updates, tau=target_rule.tau)

    def train(self, rows: Rows | Batch, scales: Params, save_at: int, fetch_timeout_s: float | None) -> Trained | None:
        """Makes all of a batch's updates. The answer has the state once the count of updates reaches `save_at`."""
        learner, before = self._learner, self._learner.updates
        learner.use_scales(scales)
        try:
            trained = Trained(*learner.train(rows if isinstance(rows, Batch) else self._fetch(rows, fetch_timeout_s)))
        except (NonFiniteError, RowsLostError) as error:  # Every member raises these, or none does.
            trained = Trained({}, {}, error=error.with_traceback(None))
        if self._index > 0:
            return None
        weights = learner.weights() if learner.updates > before else None
        return trained._replace(weights=weights, state=learner.get_state() if learner.updates >= save_at else None)

    def get_state(self) -> State:
        return self._learner.get_state()

    def close(self) -> None:
        if self._has_joined:  # Or a member that outlives the coordinator would abort, with a stack dump.
            jax.distributed.shutdown()

    def _fetch(self, rows: Rows, timeout_s: float | None) -> Batch:
        whole = self._learner.policy.model.stateful
        try:
            batch = rows.fetch(None if whole else self._group.own_columns(rows.columns, rows.blocks), timeout_s)
        except RowsLostError:
            self._group.all_agree(False)
            raise
        if not self._group.all_agree(True):
            raise RowsLostError("another member could not fetch the batch's rows")
        return batch


def _set_routes(host: str, coordinator: str) -> None:
    """Keeps NCCL on loopback if the members are, and gRPC from reaching the coordinator by a proxy."""
    if host == LOOPBACK:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if any(name in os.environ for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        others = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112 - gRPC reads these.
        direct = coordinator.rpartition(":")[0].strip("[]")
        os.environ["no_grpc_proxy"] = f"{others},{direct}" if others else direct  # noqa: SIM112


@contextlib.contextmanager
def _without_output() -> Iterator[None]:
    """Gloo prints a line when it has connected, from C++, and Ray would show that among the run's progress."""
    kept = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """A thread that is started inside does not take the core from another when it wakes, on Linux.

    Gloo's thread spins until the computing thread has released a lock. On that thread's core, it would spin in vain.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
