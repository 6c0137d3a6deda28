"""JAX's settings in the processes that act, and the devices that they act on."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import jax

from flowrl.policies import jax_compat
from flowrl.trees import Tree

WORKER_ENV_VARS = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1", "OMP_NUM_THREADS": "1"}
"""Keeps a worker's process off the GPUs, and on one thread. They must be set before JAX loads."""

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"

RUN_ONCE = {"xla_backend_optimization_level": 0}
"""Compiler options for code that seldom runs. Optimizing its random numbers would take longer than all its calls."""

# Every call here is followed by a read of its result, so handing it to another thread only adds delay.
# JAX reads this when it first uses the CPU; a process that has done so keeps its own setting.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def gpu_worker_env_vars(gpus: float) -> dict[str, str]:
    """As `WORKER_ENV_VARS`, for a worker that acts on its GPU, or on this share of one.

    By itself JAX takes three quarters of a GPU's memory when it starts. With a share, it takes memory as it needs it,
    and no more than that share.
    """
    env_vars = {name: value for name, value in WORKER_ENV_VARS.items() if name != "JAX_PLATFORMS"}
    if gpus >= 1:
        return env_vars
    # The limit has an older name too, and JAX refuses to start if both are set.
    limit = {"XLA_CLIENT_MEM_FRACTION": str(float(gpus)), "XLA_PYTHON_CLIENT_MEM_FRACTION": ""}
    return {**env_vars, _PREALLOCATE: "false", **limit}


def leave_gpu_memory_to_actors() -> None:
    """Makes JAX in this process take a GPU's memory as it needs it, unless it has started or the user has chosen."""
    os.environ.setdefault(_PREALLOCATE, "false")


def with_cpu(platforms: str | None) -> str | None:
    """A value of `JAX_PLATFORMS` that has the CPU too. It comes last, so the default device stays.

    >>> with_cpu("cuda"), with_cpu("cpu,cuda"), with_cpu(None)
    ('cuda,cpu', 'cpu,cuda', None)
    """
    return platforms if not platforms or "cpu" in platforms.split(",") else f"{platforms},cpu"


GIVEN_PLATFORMS: str | None = jax.config.values["jax_platforms"]
"""`JAX_PLATFORMS` as the user set it."""

# By default policies act on the CPU wherever they train, and JAX starts only the platforms that are listed.
jax.config.update("jax_platforms", with_cpu(GIVEN_PLATFORMS))


def cpu_device() -> jax.Device:
    """Where policies act by default."""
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
