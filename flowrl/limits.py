"""What cannot fit: the ceilings that hold on any cluster, and this machine's memory and CPUs.

Every estimate is a lower bound, so that a run which would work is never refused.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from flowrl.errors import ConfigError

MAX_ACTORS = 2**16
"""In one group, or open requests for one actor."""

MAX_ENVS = 2**20
"""For one worker."""

MAX_ROWS = 2**32
"""For a setting that counts the rows of a fragment or a batch."""

MAX_LEARNERS = 2**10
"""In one group."""

MAX_UPDATES = 2**20
"""In one call of a learner."""

MAX_UNITS = 2**24
"""In one layer."""

MAX_LAYERS = 2**12
"""Hidden layers in one MLP, or critics in one network."""

MAX_NODE_BYTES = 32 * 10**12
"""Stands in for the memory of a cluster's node, which is not known before a run starts."""

ACTOR_BYTES = 40 * 10**6
"""The private memory of a process that has loaded Ray."""

JAX_ACTOR_BYTES = 150 * 10**6
"""The same, with JAX and Flax."""

INLINE_WORKER_BYTES = 10**6
"""The compiled code that each worker adds to a process."""


def check_memory(what: str, needed_bytes: int, remedy: str, *, on_this_machine: bool = True) -> None:
    """Raises `ConfigError` if `what`, a plural such as `100 workers`, cannot fit in one machine's memory."""
    there = machine_bytes() if on_this_machine else MAX_NODE_BYTES
    if needed_bytes > there:
        room = "this machine has" if on_this_machine else "no node is taken to have more than"
        raise ConfigError(
            f"{what} need at least {say_bytes(needed_bytes)}, but {room} {say_bytes(there)} of memory; {remedy}"
        )


def check_processes(group: str, count: int, *, each_bytes: int = ACTOR_BYTES, setting: str = "count") -> None:
    """Raises `ConfigError` if this machine cannot hold that many actors, each in a process of its own."""
    remedy = f"lower {setting} to well under {machine_bytes() // each_bytes + 1:,}, or give the address of a cluster"
    check_memory(f"{group}: {count:,} actors of {say_bytes(each_bytes)} each", count * each_bytes, remedy)


def machine_bytes(root: Path = Path("/")) -> int:
    """The physical memory, or the limit of this process's control group where that is lower."""
    limits = _cgroup_limits(root, "memory", v1=["memory.limit_in_bytes"], v2=["memory.max"])
    return min([int(psutil.virtual_memory().total), *(limit for (limit,) in limits)])


def usable_cpus(root: Path = Path("/")) -> int:
    """The least of the CPUs that this process may run on and its cgroups' quotas, in whole CPUs and at least 1.

    Ray's own count misses the affinity, and limits on a nested cgroup.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _cgroup_limits(root, "cpu", v1=["cpu.cfs_quota_us", "cpu.cfs_period_us"], v2=["cpu.max"])
    return max(1, min([allowed, *(quota // period for quota, period in quotas if quota > 0)]))


def say_bytes(count: float) -> str:
    """Such as `1.5 GB`."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _cgroup_limits(root: Path, controller: str, *, v1: list[str], v2: list[str]) -> Iterator[list[int]]:
    """The numbers in the files of either version of cgroups, for the process's own group and each one above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, files = (f"sys/fs/cgroup/{controller}", v1) if controllers else ("sys/fs/cgroup", v2)
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # With no limit, a file is missing or says "max".
                yield [int(word) for name in files for word in (root / mount / folder / name).read_text().split(" ")]
