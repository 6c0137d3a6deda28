"""JAX's settings on the CPU."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

import jax

WORKER_ENV_VARS = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1", "OMP_NUM_THREADS": "1"}
"""Keeps a worker's process off the GPUs, and on one thread. They must be set before JAX loads."""

# Every call here is followed by a read of its result, so handing it to another thread only adds delay.
# JAX reads this when it first uses the CPU; a process that has done so keeps its own setting.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def cpu_sharding() -> Any:
    return jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])


@functools.cache
def one_thread_cpu() -> Any:
    """A CPU device with no thread pool to hand work to. Each client has one pool, so this is a second client."""
    if os.environ.get("PJRT_NPROC") is not None:  # A worker, or a user who has chosen.
        return jax.devices("cpu")[0]
    os.environ["PJRT_NPROC"] = "1"
    try:
        return importlib.import_module("jaxlib.xla_client").make_cpu_client(asynchronous=False).devices()[0]
    except (ImportError, AttributeError, TypeError):  # It is not among JAX's promises, and only speed depends on it.
        return jax.devices("cpu")[0]
    finally:
        del os.environ["PJRT_NPROC"]


@functools.cache
def _copy_to_cpu() -> Any:
    # One compiled call moves a whole tree in a fraction of the time of device_put, which goes leaf by leaf.
    return jax.jit(lambda tree: tree, out_shardings=cpu_sharding())


def to_cpu(tree: Any) -> Any:
    """Commits NumPy arrays to the CPU device. Compiled calls that take them then run there too."""
    return _copy_to_cpu()(tree)
