"""A shard's contents as plain arrays, which can be saved, and dealt out to another number of shards."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from flowrl.replay.frames import Refs, distinct
from flowrl.replay.table import map_named
from flowrl.trees import map_leaves

Rows: TypeAlias = dict[str, Any]
"""One entry for each slot, oldest first, under `fields`, `valid` and `priority`.

Transitions also have `frames`, the fields with a successor, and `ahead`: how many slots later a valid row's
successor lies. Only `stacks` does not go by slot. It holds the planes of each image in `obs`, and the entries
hold indices into those.
"""


def newest(rows: Rows, slots: int) -> Rows:
    """The last `slots` slots. Successors lie later than their rows, so none is cut off."""
    return {**map_leaves(lambda leaf: leaf[-slots:], _entries(rows)), "stacks": rows.get("stacks", {})}


def deal(shards: Sequence[Rows], count: int) -> list[Rows]:
    """Splits the slots of some shards evenly over `count` others. Each valid row goes to exactly one."""
    if len(shards) == count:
        return list(shards)
    stacks = [rows.get("stacks", {}) for rows in shards]
    # The planes are numbered through all shards, but not joined: they may fill most of the memory.
    starts = {path: np.cumsum([0, *(len(one[path]["planes"]) for one in stacks)]) for path in stacks[0]}
    shifted = [
        _shifted(_entries(rows), {path: int(start[index]) for path, start in starts.items()})
        for index, rows in enumerate(shards)
    ]
    joined: Rows = map_leaves(lambda *parts: np.concatenate(parts), *shifted)
    cuts = np.linspace(0, len(joined["valid"]), count + 1).astype(int).tolist()
    return [_with_planes(_piece(joined, start, stop), stacks, starts) for start, stop in itertools.pairwise(cuts)]


def _entries(rows: Rows) -> Rows:
    return {key: part for key, part in rows.items() if key != "stacks"}


def _obs_key(rows: Rows) -> str:
    return "frames" if "frames" in rows else "fields"


def _shifted(rows: Rows, offsets: dict[str, int]) -> Rows:
    key = _obs_key(rows)
    return {**rows, key: map_named(lambda path, leaf: leaf + offsets[path] if path in offsets else leaf, rows[key])}


def _piece(rows: Rows, start: int, stop: int) -> Rows:
    """Some slots, and after transitions those that hold their successors, as mere observations."""
    if "ahead" not in rows:
        return dict(map_leaves(lambda leaf: leaf[start:stop], rows))
    own = start + np.flatnonzero(rows["valid"][start:stop])
    end = int((own + rows["ahead"][own]).max(initial=stop - 1)) + 1
    piece: Rows = map_leaves(lambda leaf: leaf[start:end], rows)
    return {**piece, "valid": piece["valid"] & (np.arange(start, end) < stop)}


def _with_planes(piece: Rows, stacks: Sequence[dict[str, Any]], starts: dict[str, Any]) -> Rows:
    """Gives a piece just the planes that it uses."""
    own: dict[str, Any] = {}

    def gather(path: str, leaf: Refs) -> Refs:
        if path not in starts:
            return leaf
        used, indices = distinct(leaf)
        by_shard = np.split(used, np.searchsorted(used, starts[path][1:-1]))
        parts = [stacks[index][path]["planes"][part - starts[path][index]] for index, part in enumerate(by_shard)]
        own[path] = {**stacks[0][path], "planes": np.concatenate(parts)}
        return indices

    key = _obs_key(piece)
    return {**piece, key: map_named(gather, piece[key]), "stacks": own}
