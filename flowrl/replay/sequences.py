"""A ring of whole sequences, for recurrent networks."""

from __future__ import annotations

import numpy as np

from flowrl.batch import Batch
from flowrl.errors import ConfigError
from flowrl.replay.ring import Ring
from flowrl.replay.rows import Rows
from flowrl.replay.table import Fields, Ids, Table
from flowrl.trees import map_leaves


class SequenceRing(Ring):
    """Each slot holds one column of a batch as it came, and counts as `length` rows of the capacity."""

    def __init__(self, capacity: int, length: int) -> None:
        super().__init__(capacity // length)
        self._length = length
        self._valid_rows = np.zeros(self.slots, np.int32)
        self._table = Table(self.slots, {})

    def add(self, batch: Batch) -> tuple[Ids, Ids]:
        counts = np.count_nonzero(batch.valid, axis=0)
        if counts.max() > self._length:
            raise ConfigError(
                f"a column has {counts.max()} valid rows, but the buffer has sequence_length={self._length}; "
                "make that equal to the fragment_length"
            )
        if batch.columns > self.slots:
            raise ConfigError(
                f"a fragment has {batch.columns} sequences, but a replay shard has room for only {self.slots}; "
                f"raise the capacity to {batch.columns * self._length} rows for each shard"
            )
        columns = np.flatnonzero(counts)
        entries = map_leaves(lambda leaf: leaf.swapaxes(0, 1)[columns], self.stored_fields(batch))
        if not self.next_id:
            self._table = Table(self.slots, entries, sequences=True)
        self._table.check(entries)
        slots = (self.next_id + np.arange(len(columns))) % self.slots
        self._table.write(slots, entries)
        self._took(slots, counts[columns])
        return slots, slots[np.nonzero(batch.valid[:, columns])[1]]

    def read(self, slots: Ids) -> Fields:
        return self._table.read(slots)

    def draw(self, rng: np.random.Generator, count: int) -> Ids:
        return rng.integers(min(self.next_id, self.slots), size=count)

    def dump(self) -> Rows:
        fields, stacks = self._table.dump(self.by_age)
        return {"valid": fields.pop("valid"), "fields": fields, "stacks": stacks}

    def load(self, piece: Rows) -> Ids:
        fields = {**piece["fields"], "valid": piece["valid"]}
        if not self._table.loaded:
            self._table = Table.for_saved(self.slots, fields, piece["stacks"], sequences=True)
        slots = self.next_id + np.arange(len(piece["valid"]))
        self._table.load(slots, fields, piece["stacks"])
        self._took(slots, np.count_nonzero(piece["valid"], axis=1))
        return slots

    def nbytes(self) -> int:
        return self.drawable.nbytes + self._valid_rows.nbytes + self._table.nbytes()

    def _took(self, slots: Ids, valid_rows: Ids) -> None:
        self.rows += int(valid_rows.sum() - self._valid_rows[slots].sum())
        self._valid_rows[slots], self.drawable[slots] = valid_rows, True
        self.next_id += len(slots)
