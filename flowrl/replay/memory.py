"""How much memory a full replay buffer needs, and how much there is."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from flowrl.errors import ConfigError
from flowrl.replay.frames import PLANE_OVERHEAD_BYTES
from flowrl.replay.table import Fields, planes_at
from flowrl.trees import named_leaves

SUGGESTED_SHARE = 0.7
"""Of the memory, for the capacity that a refusal suggests. Workers and the learner need some too."""

_RING_BYTES, _PRIORITY_BYTES, _REFERENCE_BYTES = 9, 17, 4


def check_fits(
    fields: Fields, *, capacity: int, sequence_length: int | None, prioritized: bool, parts: int = 1
) -> None:
    """Raises `ConfigError` unless one of `parts` equal shares of a full buffer fits on this machine.

    Args:
        fields: Those of a batch that the buffer would store. Only their shapes and dtypes count.
        capacity: In rows.
        sequence_length: None for transitions.
        prioritized: Whether it keeps priorities.
        parts: How many machines may share it.
    """
    each = row_bytes(fields, sequence_length, prioritized=prioritized)
    needed, there = each * capacity / parts, machine_bytes()
    if needed <= there:
        return
    fitting = max(1, int(SUGGESTED_SHARE * there * parts / each))
    unit = 10 ** max(0, len(str(fitting)) - 2)
    where = "" if parts == 1 else f" on each of its {parts} shards"
    raise ConfigError(
        f"a replay buffer with capacity={capacity} needs at least {_size(needed)}{where} ({each:,.0f} bytes a row), "
        f"but this machine has {_size(there)} of memory; capacity={fitting // unit * unit} would fit, "
        "or spread more shards over a cluster"
    )


def row_bytes(fields: Fields, sequence_length: int | None, *, prioritized: bool) -> float:
    """What each row of the capacity takes, if each step adds one plane to a stack, or three to a colour image."""
    slot, planes_bytes = _RING_BYTES + prioritized * _PRIORITY_BYTES, 0
    for path, leaf in named_leaves(fields):
        rows = 1 if sequence_length is None else len(leaf)
        if (planes := planes_at(path, leaf.shape[2:], leaf.dtype)) is None:
            slot += rows * math.prod(leaf.shape[2:]) * leaf.itemsize
        else:
            slot += rows * planes.depth * _REFERENCE_BYTES
            planes_bytes += (3 if planes.depth == 3 and planes.last else 1) * (planes.size + PLANE_OVERHEAD_BYTES)
    return slot / (sequence_length or 1) + planes_bytes


def machine_bytes(root: Path = Path("/")) -> int:
    """The physical memory, or the limit of this process's control group where that is lower."""
    limits = [int(psutil.virtual_memory().total)]
    for file in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # Most do not exist, and "max" means that there is none.
            limits.append(int(file.read_text()))
    return min(limits)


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


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
