"""A Ray cluster of several nodes on this machine's loopback, and ways to break parts of a run."""

from __future__ import annotations

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import psutil
import ray
from ray.cluster_utils import Cluster

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.runtime.ray_compat import loopback_only, without_autoscaler, without_dashboard

# Ray's own settings take 16 s to find a node dead.
QUICK_HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}


class LocalCluster:
    """The first node is the head, and the one that a driver attaches to."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.nodes: dict[str, Any] = {}

    @property
    def address(self) -> str:
        return str(self._cluster.address)

    @property
    def head(self) -> str:
        return next(iter(self.nodes))

    def add_node(self, **options: Any) -> str:
        """Takes `num_cpus`, `num_gpus`, `memory` and `resources`, and returns the node's id."""
        with without_dashboard(), without_autoscaler(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)  # It only execs.
            node = self._cluster.add_node(include_dashboard=False, **options)
        self.nodes[node.node_id] = node
        return str(node.node_id)

    def kill_node(self, node_id: str) -> None:
        """Ends a node and every process on it at once, as a pre-emption does."""
        node = self.nodes.pop(node_id)
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(node, allow_graceful=False)


@contextlib.contextmanager
def local_cluster(nodes: Sequence[Mapping[str, Any]], *, quick_health_checks: bool = False) -> Iterator[LocalCluster]:
    """Starts these nodes with no dashboard and no usage reports, and ends them afterwards."""
    # In a folder of its own, it is not what another program's `ray.init()` finds.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, RAY_TMPDIR=folder),
        loopback_only(),
    ):
        cluster = Cluster()
        made = LocalCluster(cluster)
        try:
            made.add_node(**nodes[0], _system_config=dict(QUICK_HEALTH_CHECKS) if quick_health_checks else {})
            for options in nodes[1:]:
                made.add_node(**options)
            yield made
        finally:
            for node_id in list(made.nodes)[1:]:
                made.kill_node(node_id)
            cluster.shutdown()


def locate(group: ActorGroup, index: int) -> tuple[str, int]:
    """The node and the process id of an actor that has started."""
    ref: Any = group.members[index].ref
    asked = ref.handle.__ray_call__.remote(lambda _: (ray.get_runtime_context().get_node_id(), os.getpid()))
    node, pid = ray.get(asked, timeout=120)
    return node, pid


def kill_actor(group: ActorGroup, index: int) -> None:
    """Sends SIGKILL to an actor's process, without a word to Ray or flowrl."""
    psutil.Process(locate(group, index)[1]).kill()


def at_work(group: ActorGroup) -> bool:
    """Whether every actor of the group has answered since it was last replaced."""
    return not any(member.fruitless for member in group.members)
