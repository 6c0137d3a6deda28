"""Counts the CPUs that this process may use. Ray's own count misses its affinity, and limits on a nested cgroup."""

from __future__ import annotations

import contextlib
import os
import pathlib
from collections.abc import Iterator


def usable_cpus(root: pathlib.Path = pathlib.Path("/")) -> int:
    """The least of the CPUs that it may run on and its cgroups' quotas, in whole CPUs and at least 1."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([allowed, *_quotas(root)])))


def _quotas(root: pathlib.Path) -> Iterator[float]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2 of cgroups.
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = pathlib.PurePath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
                quota, period = map(int, " ".join((mount / folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota / period
