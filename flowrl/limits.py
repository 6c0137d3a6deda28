"""What cannot fit: the ceilings that hold on any cluster, and this machine's memory.

Every estimate is a lower bound, so that a run which would work is never refused.
"""

from __future__ import annotations

import contextlib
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
    limits = [int(psutil.virtual_memory().total)]
    for file in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # Most do not exist, and "max" means that there is none.
            limits.append(int(file.read_text()))
    return min(limits)


def say_bytes(count: float) -> str:
    """Such as `1.5 GB`."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _limit_files(root: Path) -> Iterator[Path]:
    """Where either version of cgroups may hold a limit: for the process's own group, and each one above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                yield root / "sys/fs/cgroup" / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes"
