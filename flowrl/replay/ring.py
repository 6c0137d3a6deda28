"""What the two kinds of storage share: slots that are overwritten oldest first."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch
from flowrl.replay.rows import Rows
from flowrl.replay.streamed import StreamedArray
from flowrl.replay.table import Fields, Ids
from flowrl.trees import Array


class Ring(abc.ABC):
    """Entries get ascending ids, and lie at `id % slots`.

    Attributes:
        drawable: Which slots can be sampled.
        rows: How many valid rows those hold.
        next_id: The id of the next new entry.
    """

    not_stored: ClassVar[tuple[str, ...]] = ("priority", "replay_id", "importance_weight")

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.drawable = np.zeros(slots, bool)
        self.rows = 0
        self.next_id = 0

    @abc.abstractmethod
    def add(self, batch: Batch) -> tuple[Ids, Ids]:
        """Copies a batch in. Returns the slots that it took, and the slot of each of its valid rows."""

    @abc.abstractmethod
    def read(self, slots: Ids) -> Fields:
        """The fields of a batch with a column for each of these slots."""

    @abc.abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> Ids:
        """Drawable slots, chosen uniformly."""

    @abc.abstractmethod
    def dump(self) -> Rows:
        """The contents, without priorities, as streamed arrays. Nothing may be added until those have been read."""

    @abc.abstractmethod
    def load(self, piece: Rows) -> Ids:
        """Appends one of `pieces()` to a ring that has only been loaded so far. Returns the slots that it took."""

    @abc.abstractmethod
    def nbytes(self) -> int:
        """The memory that it takes."""

    def close(self) -> None:  # noqa: B027
        """Frees what it holds besides memory."""

    def stored_fields(self, batch: Batch) -> Fields:
        """The fields that it keeps of a batch."""
        return {name: tree for name, tree in batch.fields.items() if name not in self.not_stored}

    def ids(self, slots: Ids) -> Ids:
        """The ids of the entries that are now in these slots."""
        return self.next_id - 1 - (self.next_id - 1 - slots) % self.slots

    def holds(self, ids: Ids) -> NDArray[np.bool_]:
        """Which of these entries have not been overwritten."""
        return (ids >= self.next_id - self.slots) & (ids < self.next_id)

    def by_age(self, take: Callable[[Ids], Array]) -> StreamedArray:
        """What `take` gives for the slots in use, oldest first."""
        oldest, example = max(0, self.next_id - self.slots), take(np.zeros(0, np.int64))
        return StreamedArray(
            (self.next_id - oldest, *example.shape[1:]),
            example.dtype,
            lambda start, stop: take(np.arange(oldest + start, oldest + stop) % self.slots),
        )
