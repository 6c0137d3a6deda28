"""A ring of preallocated arrays that holds each observation once."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch, Origin
from flowrl.errors import ConfigError
from flowrl.replay.rows import Rows
from flowrl.trees import map_leaves, named_leaves

Ids = NDArray[np.int64]

_NOT_STORED = ("valid", "steps", "priority", "replay_id", "importance_weight")


class _Tail(NamedTuple):
    """The last fragment from one worker: where it came from, and its rows' ids."""

    origin: Origin
    ids: Ids


class Storage:
    """Each slot holds one row with its observation, and points to the slot of the row's successor.

    Rows get ascending ids, and lie at `id % capacity`. A successor is always newer than its row, so it is
    overwritten later. Where a fragment begins with rows that ended its worker's previous one, it completes
    those slots instead of taking new ones.

    Attributes:
        valid: Which slots hold a transition that can be sampled. The others hold only an observation.
        rows: How many do.
        next_id: The id of the next new slot.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.valid = np.zeros(capacity, bool)
        self.rows = 0
        self.next_id = 0
        self._successor = np.zeros(capacity, np.int64)
        self._frames: dict[str, Any] = {}
        self._rows: dict[str, Any] = {}
        self._tails: dict[int, _Tail] = {}

    def add(self, batch: Batch) -> Ids:
        """Copies a batch in. Returns the slots of its T + 1 rows."""
        length, columns = batch.length, batch.columns
        frames, rows = self._fitted(batch)
        reused = self._overlap(batch)
        fresh = self.next_id + np.arange((length + 1 - len(reused)) * columns).reshape(-1, columns)
        self.next_id += fresh.size
        ids = np.concatenate([reused, fresh])
        slots = ids % self.capacity
        map_leaves(lambda kept, new: kept.__setitem__(slots[len(reused) :], new[len(reused) :]), self._frames, frames)
        map_leaves(lambda kept, new: kept.__setitem__(slots[:-1], new), self._rows, rows)
        if "steps" in batch:
            self._successor[slots[:-1]] = slots[np.arange(length)[:, None] + batch.steps, np.arange(columns)]
        else:
            self._successor[slots[:-1]] = slots[1:]
        self.rows += batch.valid_rows - int(np.count_nonzero(self.valid[slots]))
        self.valid[slots[:-1]], self.valid[slots[-1]] = batch.valid, False
        if len(batch.origins) == 1:
            self._tails[batch.origins[0].worker] = _Tail(batch.origins[0], ids)
        return slots

    def read(self, slots: Ids) -> dict[str, Any]:
        """The transitions in these slots, as the fields of a batch with T = 1."""
        with_successors = np.stack([slots, self._successor[slots]])
        return {
            **map_leaves(lambda kept: kept.take(with_successors, axis=0), self._frames),
            **map_leaves(lambda kept: kept.take(slots[None], axis=0), self._rows),
            "valid": np.ones((1, len(slots)), bool),
        }

    def ids(self, slots: Ids) -> Ids:
        """The ids of the rows that are now in these slots."""
        return self.next_id - 1 - (self.next_id - 1 - slots) % self.capacity

    def holds(self, ids: Ids) -> NDArray[np.bool_]:
        """Which of these rows have not been overwritten."""
        return (ids >= self.next_id - self.capacity) & (ids < self.next_id)

    def slots_by_age(self) -> Ids:
        """The slots in use, oldest first."""
        return np.arange(max(0, self.next_id - self.capacity), self.next_id) % self.capacity

    def dump(self) -> Rows:
        """A copy of the contents, without priorities."""
        slots = self.slots_by_age()
        rows: Rows = map_leaves(lambda kept: kept[slots], {"frames": self._frames, "fields": self._rows})
        return {**rows, "valid": self.valid[slots], "ahead": (self._successor[slots] - slots) % self.capacity}

    def load(self, rows: Rows) -> None:
        """Fills an empty storage from slot 0 on."""
        count = len(rows["valid"])
        self._allocate(*map_leaves(lambda leaf: leaf[None], (rows["frames"], rows["fields"])))
        map_leaves(
            lambda kept, saved: kept.__setitem__(slice(count), saved),
            (self._frames, self._rows),
            (rows["frames"], rows["fields"]),
        )
        self.valid[:count] = rows["valid"]
        self._successor[:count] = (np.arange(count) + rows["ahead"]) % self.capacity
        self.rows, self.next_id = int(np.count_nonzero(rows["valid"])), count

    def _allocate(self, frames: dict[str, Any], rows: dict[str, Any]) -> None:
        self._frames, self._rows = map_leaves(
            lambda leaf: np.zeros((self.capacity, *leaf.shape[2:]), leaf.dtype), (frames, rows)
        )
        self._layout = _layout(frames | rows)

    def _fitted(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Any]]:
        """Splits the fields into those with T + 1 rows and those with T. The first batch sets the layout."""
        if (needed := (batch.length + 1) * batch.columns) > self.capacity:
            raise ConfigError(f"a fragment takes {needed} slots, but a replay shard has only {self.capacity}")
        frames: dict[str, Any] = {}
        rows: dict[str, Any] = {}
        for name, tree in batch.fields.items():
            if name not in _NOT_STORED:
                (rows if len(next(named_leaves(tree))[1]) == batch.length else frames)[name] = tree
        if not self._frames:
            self._allocate(frames, rows)
        if (layout := _layout(frames | rows)) != self._layout:
            differing = sorted({name for name, _ in layout.items() ^ self._layout.items()})
            raise ValueError(f"this batch differs from those in the replay buffer in {', '.join(differing)}")
        return frames, rows

    def _overlap(self, batch: Batch) -> Ids:
        """The ids of the batch's first rows, where an earlier fragment has already stored their observations."""
        none = np.zeros((0, batch.columns), np.int64)
        origin = batch.origins[0] if len(batch.origins) == 1 else None
        tail = None if origin is None else self._tails.get(origin.worker)
        if origin is None or tail is None or (origin.restart, origin.envs) != (tail.origin.restart, tail.origin.envs):
            return none
        offset = origin.first_row - tail.origin.first_row
        ids = tail.ids[offset:]
        oldest_kept = self.next_id + (batch.length + 1) * batch.columns - self.capacity
        if offset <= 0 or not 0 < len(ids) <= batch.length or ids[0, 0] < oldest_kept:
            return none
        slots = ids % self.capacity
        same = map_leaves(
            lambda kept, new: np.array_equal(kept[slots], new[: len(ids)]), self._frames["obs"], batch.obs
        )
        return ids if all(equal for _, equal in named_leaves(same)) and not self.valid[slots].any() else none


def _layout(fields: dict[str, Any]) -> dict[str, Any]:
    return {path: (leaf.shape[2:], leaf.dtype.kind) for path, leaf in named_leaves(fields)}
