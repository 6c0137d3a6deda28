"""Watches the memory of a run's processes, and judges whether it is flat.

Flat means that from the end of the first third to the end, no process's private memory grew by both 5% and the
allowed noise, nor the object store's by that noise, and that processes did not pile up.
"""

from __future__ import annotations

import contextlib
import statistics
from typing import NamedTuple

import psutil
import ray

MAX_GROWTH = 0.05
SAMPLES = 120
STORE = "object store"


class Sample(NamedTuple):
    score: float
    megabytes: dict[str, float]


def memory(names: dict[int, str]) -> dict[str, float]:
    """The private memory of this process and of each that it has started, and the object store's use."""
    used = ray.cluster_resources()["object_store_memory"] - ray.available_resources().get("object_store_memory", 0)
    found = {STORE: used / 1e6}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            info = process.memory_info()
            name = names.setdefault(process.pid, f"{process.name()} {process.pid}")
            found[name] = (info.rss - getattr(info, "shared", 0)) / 1e6
    return found


def judge_memory(samples: list[Sample], noise_mb: float) -> list[str]:
    """Prints a line for each process that lived through the last two thirds, and returns the problems."""
    watched = samples[len(samples) // 3 :]
    span = max(1, len(watched) // 8)
    early, late = watched[:span], watched[-span:]
    problems = []
    for name in [name for name in watched[0].megabytes if all(name in sample.megabytes for sample in watched)]:
        before, after = (statistics.median(sample.megabytes[name] for sample in part) for part in (early, late))
        print(f"  {name:28} {before:7.1f} MB -> {after:7.1f} MB")
        if after - before > max(noise_mb, 0 if name == STORE else MAX_GROWTH * before):
            problems.append(f"{name} grew by {after - before:.0f} MB")
    most, fewest = max(len(sample.megabytes) for sample in early), min(len(sample.megabytes) for sample in late)
    return problems + ([f"{fewest - most} more processes"] if fewest > most + 1 else [])
