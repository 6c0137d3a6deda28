"""JAX's settings on the CPU."""

from __future__ import annotations

import functools
from typing import Any

import jax

WORKER_ENV_VARS = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1", "OMP_NUM_THREADS": "1"}
"""Keeps a worker's process off the GPUs, and on one thread. They must be set before JAX loads."""

# Every call here is followed by a read of its result, so handing it to another thread only adds delay.
# JAX reads this when it first uses the CPU; a process that has done so keeps its own setting.
jax.config.update("jax_cpu_enable_async_dispatch", False)


@functools.cache
def _copy_to_cpu() -> Any:
    # One compiled call moves a whole tree in a fraction of the time of device_put, which goes leaf by leaf.
    return jax.jit(lambda tree: tree, out_shardings=jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0]))


def to_cpu(tree: Any) -> Any:
    """Commits NumPy arrays to the CPU device. Compiled calls that take them then run there too."""
    return _copy_to_cpu()(tree)
