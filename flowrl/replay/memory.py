"""How much memory a full replay buffer needs."""

from __future__ import annotations

import math

from flowrl.errors import ConfigError
from flowrl.limits import machine_bytes, say_bytes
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
        f"a replay buffer with capacity={capacity} needs at least {say_bytes(needed)}{where} "
        f"({each:,.0f} bytes a row), but this machine has {say_bytes(there)} of memory; "
        f"capacity={fitting // unit * unit} would fit, or spread more shards over a cluster"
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
