"""Where actors run: on this machine or on a cluster, at which address, and whether there are GPUs."""

from __future__ import annotations

import sys

from flowrl.dataflow.actors.executor import Executor
from flowrl.runtime.address import job_address
from flowrl.runtime.executor import RayExecutor
from flowrl.runtime.session import SESSION

LOOPBACK = "127.0.0.1"


def on_this_machine(executor: Executor) -> bool:
    """False wherever they may run on a cluster. It does not import Ray."""
    if not isinstance(executor, RayExecutor):
        return executor.inline
    ray = sys.modules.get("ray")  # If it is not loaded, the user cannot have connected to a cluster.
    connected = ray is not None and ray.is_initialized()
    return executor.address is None and (SESSION.embedded if connected else job_address() is None)


def own_host() -> str:
    """The address at which other actors reach this one: loopback on a private Ray, and else its node's."""
    import ray

    return LOOPBACK if SESSION.embedded else str(ray.util.get_node_ip_address())


def cluster_has_gpus() -> bool:
    """Ray must be running."""
    from flowrl.runtime.placement.nodes import live_nodes  # It imports Ray, which must wait until the session is open.

    return any(node.total.get("GPU") for node in live_nodes().values())
