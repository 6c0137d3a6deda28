"""Tells, before anything starts, whether an executor's actors will share this machine."""

from __future__ import annotations

import sys

from flowrl.dataflow.actors.executor import Executor
from flowrl.runtime.address import job_address
from flowrl.runtime.executor import RayExecutor
from flowrl.runtime.session import SESSION


def on_this_machine(executor: Executor) -> bool:
    """False wherever they may run on a cluster. It does not import Ray."""
    if not isinstance(executor, RayExecutor):
        return executor.inline
    ray = sys.modules.get("ray")  # If it is not loaded, the user cannot have connected to a cluster.
    connected = ray is not None and ray.is_initialized()
    return executor.address is None and (SESSION.embedded if connected else job_address() is None)
