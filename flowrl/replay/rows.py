"""A shard's contents as plain arrays, which can be saved, and dealt out to another number of shards."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from flowrl.trees import map_leaves

Rows: TypeAlias = dict[str, Any]
"""One entry for each slot, oldest first, under `frames`, `fields`, `valid`, `priority` and `ahead`.

`ahead` is how many slots later a valid row's successor lies.
"""


def newest(rows: Rows, slots: int) -> Rows:
    """The last `slots` slots. Successors lie later than their rows, so none is cut off."""
    kept: Rows = map_leaves(lambda leaf: leaf[-slots:], rows)
    return kept


def deal(shards: Sequence[Rows], count: int) -> list[Rows]:
    """Splits the rows of some shards evenly over `count` others. Each valid row goes to exactly one."""
    if len(shards) == count:
        return list(shards)
    joined: Rows = map_leaves(lambda *parts: np.concatenate(parts), *shards)
    cuts = np.linspace(0, len(joined["valid"]), count + 1).astype(int).tolist()
    return [_piece(joined, start, stop) for start, stop in itertools.pairwise(cuts)]


def _piece(rows: Rows, start: int, stop: int) -> Rows:
    """Some slots, and after them those that hold their successors, as mere observations."""
    own = start + np.flatnonzero(rows["valid"][start:stop])
    end = int((own + rows["ahead"][own]).max(initial=stop - 1)) + 1
    piece: Rows = map_leaves(lambda leaf: leaf[start:end], rows)
    return {**piece, "valid": piece["valid"] & (np.arange(start, end) < stop)}
