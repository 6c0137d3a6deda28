"""One shard of a replay buffer: it stores, samples and reprioritizes. It knows nothing of Ray."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowrl.batch import DEFAULT_POLICY, Batch
from flowrl.dataflow.context import derive_seed
from flowrl.errors import NonFiniteError
from flowrl.replay.priorities import PriorityTree
from flowrl.replay.rows import Rows, newest
from flowrl.replay.storage import Ids, Storage

MIN_PRIORITY = 1e-6
"""Keeps a row with no error from never being drawn again."""

# A replay id is the shard, its restart count and the row's id, in one int64, so that it survives any
# reshaping of a batch.
ROW_BITS, RESTART_BITS = 40, 11
MAX_SHARDS = 2 ** (63 - ROW_BITS - RESTART_BITS)


def shard_of(replay_ids: Ids) -> Ids:
    return replay_ids >> (ROW_BITS + RESTART_BITS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardSpec:
    """Everything that a shard is made from. Calling it makes one."""

    capacity: int
    alpha: float
    beta: float
    seed: int

    def __call__(self, index: int, restart: int) -> ReplayShard:
        return ReplayShard(self, index, restart)


class ReplayShard:
    """Uniform replay, or with `alpha` above 0, proportional prioritized replay (Schaul et al., 2016)."""

    def __init__(self, spec: ShardSpec, index: int, restart: int) -> None:
        self._spec = spec
        self._life = (index << RESTART_BITS) | (restart % 2**RESTART_BITS)
        self._storage = Storage(spec.capacity)
        self._tree = PriorityTree(spec.capacity) if spec.alpha > 0 else None
        self._rng = np.random.default_rng(derive_seed(spec.seed, "replay", index, restart))
        self._max_priority = 1.0
        self._policy = DEFAULT_POLICY

    def rows(self) -> int:
        """How many transitions it holds."""
        return self._storage.rows

    def add(self, batch: Batch) -> None:
        """Stores the valid rows, at the batch's `priority`, or else at the highest so far."""
        if self._storage.next_id and batch.policy != self._policy:
            raise ValueError(f"this buffer holds rows of {self._policy!r}, and cannot take {batch.policy!r}")
        self._policy = batch.policy
        values = np.zeros((batch.length + 1, batch.columns))
        if self._tree is not None:
            given = batch.priority[batch.valid] if "priority" in batch else np.array(self._max_priority)
            values[:-1][batch.valid] = self._scaled(given)
        slots = self._storage.add(batch)
        if self._tree is not None:
            self._tree.set(slots.ravel(), values.ravel())

    def sample(self, batch_size: int, blocks: int = 1, beta: float | None = None) -> Batch:
        """Draws `blocks` batches, with replacement, as the columns of one batch with T = 1."""
        if not self._storage.rows:
            raise ValueError("the replay buffer is empty")
        if self._tree is None:
            fields = self._storage.read(self._uniform_slots(blocks * batch_size))
        else:
            strata = (np.arange(batch_size) + self._rng.random((blocks, batch_size))) / batch_size
            slots = self._tree.find(strata.ravel())
            weights = (self._tree.get(slots) / self._tree.smallest) ** -(self._spec.beta if beta is None else beta)
            fields = self._storage.read(slots)
            fields["importance_weight"] = weights.astype(np.float32)[None]
            fields["replay_id"] = (self._life << ROW_BITS | self._storage.ids(slots))[None]
        return Batch.unchecked(fields, self._policy, blocks=blocks)

    def update_priorities(self, replay_ids: Ids, priorities: NDArray[Any]) -> int:
        """Sets the priorities of sampled rows. Returns how many were stale: overwritten, or lost in a restart."""
        assert self._tree is not None
        ids = replay_ids & (2**ROW_BITS - 1)
        current = (replay_ids >> ROW_BITS == self._life) & self._storage.holds(ids)
        self._tree.set(ids[current] % self._spec.capacity, self._scaled(priorities[current]))
        return len(ids) - int(np.count_nonzero(current))

    def dump(self) -> dict[str, Any] | None:
        """Its rows with their priorities, or None while it is empty."""
        if not self._storage.next_id:
            return None
        slots = self._storage.slots_by_age()
        priority = np.ones(len(slots)) if self._tree is None else self._tree.get(slots) ** (1 / self._spec.alpha)
        rows = {**self._storage.dump(), "priority": priority}
        return {"policy": self._policy, "max_priority": self._max_priority, "rows": rows}

    def load(self, policy: str, max_priority: float, rows: Rows) -> int:
        """Fills an empty shard with as many of the newest rows as fit. Returns how many transitions that is."""
        rows = newest(rows, self._spec.capacity)
        self._storage.load(rows)
        self._policy, self._max_priority = policy, max_priority
        if self._tree is not None:
            self._tree.set(np.arange(len(rows["valid"])), np.where(rows["valid"], self._scaled(rows["priority"]), 0))
        return self._storage.rows

    def _scaled(self, priorities: NDArray[Any]) -> NDArray[np.float64]:
        magnitudes = np.maximum(np.abs(priorities, dtype=np.float64), MIN_PRIORITY)
        highest = float(magnitudes.max(initial=self._max_priority))
        if not np.isfinite(highest):
            raise NonFiniteError(f"a replay priority is {highest}")
        self._max_priority = highest
        scaled: NDArray[np.float64] = magnitudes**self._spec.alpha
        return scaled

    def _uniform_slots(self, count: int) -> Ids:
        storage = self._storage
        used = min(storage.next_id, storage.capacity)
        found = np.zeros(0, np.int64)
        while len(found) < count:  # Some slots hold only an observation, so draw extra and drop those.
            drawn = self._rng.integers(used, size=int(1.1 * count * used / storage.rows) + 8)
            found = np.concatenate([found, drawn[storage.valid[drawn]]])
        return found[:count]
