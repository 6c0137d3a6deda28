"""JAX's settings on the CPU."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import jax

from flowrl.policies import jax_compat
from flowrl.trees import Tree

WORKER_ENV_VARS = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1", "OMP_NUM_THREADS": "1"}
"""Keeps a worker's process off the GPUs, and on one thread. They must be set before JAX loads."""

RUN_ONCE = {"xla_backend_optimization_level": 0}
"""Compiler options for code that seldom runs. Optimizing its random numbers would take longer than all its calls."""

# Every call here is followed by a read of its result, so handing it to another thread only adds delay.
# JAX reads this when it first uses the CPU; a process that has done so keeps its own setting.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def with_cpu(platforms: str | None) -> str | None:
    """A value of `JAX_PLATFORMS` that has the CPU too. It comes last, so the default device stays.

    >>> with_cpu("cuda"), with_cpu("cpu,cuda"), with_cpu(None)
    ('cuda,cpu', 'cpu,cuda', None)
    """
    return platforms if not platforms or "cpu" in platforms.split(",") else f"{platforms},cpu"


GIVEN_PLATFORMS: str | None = jax.config.values["jax_platforms"]
"""`JAX_PLATFORMS` as the user set it."""

# Policies act on the CPU wherever they train, and JAX starts only the platforms that are listed.
jax.config.update("jax_platforms", with_cpu(GIVEN_PLATFORMS))


def cpu_device() -> jax.Device:
    """Where policies act."""
    try:
        return jax.devices("cpu")[0]
    except RuntimeError:  # JAX had started its platforms, without the CPU, before this module was loaded.
        return _own_cpu()


_own_cpu = functools.cache(jax_compat.new_cpu_device)


@functools.cache
def one_thread_cpu() -> jax.Device:
    """A CPU device with no thread pool to hand work to. Each client has one pool, so this is a second client."""
    if os.environ.get("PJRT_NPROC") is not None:  # A worker, or a user who has chosen.
        return cpu_device()
    os.environ["PJRT_NPROC"] = "1"
    try:
        return jax_compat.new_cpu_device()
    except (ImportError, AttributeError, TypeError):  # It is not among JAX's promises, and only speed depends on it.
        return cpu_device()
    finally:
        del os.environ["PJRT_NPROC"]


@functools.cache
def _copy_to(device: jax.Device) -> Callable[[Tree], Tree]:
    # One compiled call moves a whole tree in a fraction of the time of device_put, which goes leaf by leaf.
    return jax.jit(lambda tree: tree, out_shardings=jax.sharding.make_single_device_sharding(device))


def to_device(tree: Tree, device: jax.Device) -> Tree:
    """Commits NumPy arrays to a device. Compiled calls that take them then run there too."""
    return _copy_to(device)(tree)


def to_cpu(tree: Tree) -> Tree:
    return to_device(tree, cpu_device())
