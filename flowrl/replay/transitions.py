"""A ring of transitions that holds each observation once."""

from __future__ import annotations

import operator
from typing import NamedTuple

import numpy as np

from flowrl.batch import Batch, Origin
from flowrl.errors import ConfigError
from flowrl.replay.ring import Ring
from flowrl.replay.rows import Rows
from flowrl.replay.table import Fields, Ids, Table
from flowrl.trees import map_leaves, named_leaves


class _Tail(NamedTuple):
    """The last fragment from one worker: where it came from, and its rows' ids."""

    origin: Origin
    ids: Ids


class TransitionRing(Ring):
    """Each slot holds one row with its observation, and points to the slot of the row's successor.

    Slots that are not drawable hold only an observation. A successor is always newer than its row, so it is
    overwritten later. Where a fragment begins with rows that ended its worker's previous one, it completes
    those slots instead of taking new ones.
    """

    not_stored = (*Ring.not_stored, "valid", "stepped", "steps")

    def __init__(self, slots: int) -> None:
        super().__init__(slots)
        self._successor = np.zeros(slots, np.int64)
        self._frames = self._rows = Table(slots, {})
        self._tails: dict[int, _Tail] = {}
        self._checked_form: list[tuple[str, tuple[int, ...], np.dtype]] = []
        self._frame_names: list[str] = []

    def add(self, batch: Batch) -> tuple[Ids, Ids]:
        length, columns = batch.length, batch.columns
        frames, rows = self._fitted(batch)
        steps = _checked_steps(batch) if "steps" in batch else None
        reused = self._overlap(batch, frames)
        fresh = self.next_id + np.arange((length + 1 - len(reused)) * columns).reshape(-1, columns)
        self.next_id += fresh.size
        ids = np.concatenate([reused, fresh])
        slots = ids % self.slots
        acted, valid = slots[:-1], batch["valid"]
        self._frames.write(slots[len(reused) :], map_leaves(operator.itemgetter(np.s_[len(reused) :]), frames))
        self._rows.write(acted, rows)
        if steps is None:
            self._successor[acted] = slots[1:]
        else:
            self._successor[acted] = slots.take(np.arange(acted.size).reshape(-1, columns) + steps * columns)
        self.rows += int(np.count_nonzero(valid) - np.count_nonzero(self.drawable[slots]))
        self.drawable[acted], self.drawable[slots[-1]] = valid, False
        if len(batch.origins) == 1:
            self._tails[batch.origins[0].worker] = _Tail(batch.origins[0], ids)
        return slots.ravel(), acted[valid]

    def read(self, slots: Ids) -> Fields:
        return self._read_pairs(slots, self._successor[slots])

    def draw(self, rng: np.random.Generator, count: int) -> Ids:
        used = min(self.next_id, self.slots)
        # Some slots hold only an observation, so draw extra and drop those.
        drawn = (rng.random(int(1.1 * count * used / self.rows) + 8) * used).astype(np.int64)
        found: Ids = drawn[self.drawable.take(drawn)][:count]
        return found if len(found) == count else np.concatenate([found, self.draw(rng, count - len(found))])

    def dump(self) -> Rows:
        frames, stacks = self._frames.dump(self.by_age)
        return {
            "frames": frames,
            "stacks": stacks,
            "fields": self._rows.dump(self.by_age)[0],
            "valid": self.by_age(self.drawable.take),
            "ahead": self.by_age(lambda slots: (self._successor[slots] - slots) % self.slots),
        }

    def load(self, piece: Rows) -> Ids:
        if not self._frames.loaded:
            self._frames = Table.for_saved(self.slots, piece["frames"], piece["stacks"])
            self._rows = Table.for_saved(self.slots, piece["fields"], {})
        slots = self.next_id + np.arange(len(piece["valid"]))
        self._frames.load(slots, piece["frames"], piece["stacks"])
        self._rows.load(slots, piece["fields"], {})
        self.drawable[slots], self._successor[slots] = piece["valid"], (slots + piece["ahead"]) % self.slots
        self.rows += int(np.count_nonzero(piece["valid"]))
        self.next_id += len(slots)
        return slots

    def nbytes(self) -> int:
        return self.drawable.nbytes + self._successor.nbytes + self._frames.nbytes() + self._rows.nbytes()

    def _read_pairs(self, slots: Ids, successors: Ids) -> Fields:
        return {
            **self._frames.read(np.array([slots, successors])),
            **self._rows.read(slots[None]),
            "valid": np.ones((1, len(slots)), bool),
        }

    def _fitted(self, batch: Batch) -> tuple[Fields, Fields]:
        """Splits the fields into those with T + 1 rows and the rest. The first batch sets the layout."""
        if (needed := (batch.length + 1) * batch.columns) > self.slots:
            raise ConfigError(f"a fragment takes {needed} slots, but a replay shard has only {self.slots}")
        fields = self.stored_fields(batch)
        form = [(path, leaf.shape, leaf.dtype) for path, leaf in named_leaves(fields)]
        if form != self._checked_form:
            self._check(fields, batch.length)
            self._checked_form = form
        frames = {name: fields.pop(name) for name in self._frame_names}
        return frames, fields

    def _check(self, fields: Fields, length: int) -> None:
        frames: Fields = {}
        rows: Fields = {}
        for name, tree in fields.items():
            (frames if any(len(leaf) > length for _, leaf in named_leaves(tree)) else rows)[name] = tree
        for path, leaf in named_leaves(frames):
            if len(leaf) <= length:
                raise ValueError(
                    f"{path} has {len(leaf)} rows and other parts of its field have {length + 1}, "
                    "which replay cannot keep together; make it a field of its own"
                )
        first_frames, first_rows = map_leaves(lambda leaf: leaf[0], (frames, rows))
        if not self.next_id:
            self._frames, self._rows = Table(self.slots, first_frames), Table(self.slots, first_rows)
        self._frames.check(first_frames)
        self._rows.check(first_rows)
        self._frame_names = list(frames)

    def _overlap(self, batch: Batch, frames: Fields) -> Ids:
        """The ids of the batch's first rows, where an earlier fragment has already stored the same `frames`."""
        ids = self._repeated(batch)
        # Not only `obs`: a stage's own field, such as a value, may differ between the two fragments.
        return ids if self._holds_same(ids, frames) and not self.drawable[ids % self.slots].any() else ids[:0]

    def _repeated(self, batch: Batch) -> Ids:
        """The ids of the rows that ended a worker's last fragment and, by their origins, begin this one."""
        none = np.zeros((0, batch.columns), np.int64)
        origin = batch.origins[0] if len(batch.origins) == 1 else None
        tail = None if origin is None else self._tails.get(origin.worker)
        if origin is None or tail is None or (origin.restart, origin.envs) != (tail.origin.restart, tail.origin.envs):
            return none
        offset = origin.first_row - tail.origin.first_row
        ids = tail.ids[offset:]
        oldest_kept = self.next_id + (batch.length + 1) * batch.columns - self.slots
        return none if offset <= 0 or not 0 < len(ids) <= batch.length or ids[0, 0] < oldest_kept else ids

    def _holds_same(self, ids: Ids, frames: Fields) -> bool:
        """Whether there are such rows, and they are the first of these fields."""
        if not len(ids):
            return False
        stored = self._frames.read(ids % self.slots)
        kept = {name: stored[name] for name in frames}
        same = map_leaves(lambda old, new: np.array_equal(old, new[: len(ids)]), kept, frames)
        return all(equal for _, equal in named_leaves(same))


def _checked_steps(batch: Batch) -> Ids | None:
    """How many rows later each row's successor lies, or None if it is always the next."""
    steps: Ids = batch["steps"]
    counts = (
        isinstance(steps, np.ndarray) and steps.dtype.kind in "iu" and steps.ndim == 2 and len(steps) <= batch.length
    )
    if counts and not np.count_nonzero(steps != 1):
        return None
    left = np.arange(batch.length, 0, -1)[:, None]
    if not counts or (batch.valid & ((steps < 1) | (steps > left))).any():
        raise ValueError(
            "replay reads the field 'steps' as how many rows later each row's successor lies, as NStep writes it, "
            "and this batch's cannot mean that; give your own field another name"
        )
    return steps
