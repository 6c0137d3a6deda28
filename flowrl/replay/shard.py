"""One shard of a replay buffer: it stores, samples and reprioritizes. It knows nothing of Ray."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from flowrl.batch import DEFAULT_POLICY, Batch
from flowrl.dataflow.context import derive_seed
from flowrl.errors import ConfigError, NonFiniteError, StageError
from flowrl.replay.memory import check_fits
from flowrl.replay.priorities import PriorityTree, mix_by_slot
from flowrl.replay.ring import Ring
from flowrl.replay.rows import Dump, Rows
from flowrl.replay.sequences import SequenceRing
from flowrl.replay.table import Fields, Ids
from flowrl.replay.transitions import TransitionRing
from flowrl.trees import Array

if TYPE_CHECKING:
    from flowrl.replay.hindsight.settings import Hindsight

MIN_PRIORITY = 1e-6
"""Keeps a row with no error from never being drawn again."""

# A replay id is the shard, its restart count and the row's id, in one int64, so that it survives any
# reshaping of a batch.
ROW_BITS, RESTART_BITS = 40, 11
MAX_SHARDS = 2 ** (63 - ROW_BITS - RESTART_BITS)


def shard_of(replay_ids: Ids) -> Ids:
    return replay_ids >> (ROW_BITS + RESTART_BITS)


class ShardTooLargeError(StageError, ConfigError):
    """A shard does not fit on its machine. As a `StageError` it reaches the user unwrapped, still a `ConfigError`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardSpec:
    """Everything that a shard is made from. Calling it makes one."""

    capacity: int
    alpha: float
    beta: float
    seed: int
    sequence_length: int | None = None
    priority_eta: float = 0.9
    shards: int = 1
    name: str = "replay"
    hindsight: Hindsight | None = None

    def __call__(self, index: int, restart: int) -> ReplayShard:
        return ReplayShard(self, index, restart)


class ReplayShard:
    """Uniform replay, or with `alpha` above 0, proportional prioritized replay (Schaul et al., 2016)."""

    def __init__(self, spec: ShardSpec, index: int, restart: int) -> None:
        self._spec = spec
        self._label = f"{spec.name}[{index}]"
        self._life = (index << RESTART_BITS) | (restart % 2**RESTART_BITS)
        self._check_fits({})  # The ring's own arrays are allocated before the first batch shows the rest.
        self._fits = False
        self._rng = np.random.default_rng(derive_seed(spec.seed, "replay", index, restart))
        self._ring = self._make_ring()
        self._tree = PriorityTree(self._ring.slots) if spec.alpha > 0 else None
        self._max_priority = 1.0
        self._policy = DEFAULT_POLICY

    def rows(self) -> int:
        """How many valid rows it holds."""
        return self._ring.rows

    def nbytes(self) -> int:
        """The memory that it takes, counting its preallocated arrays in full."""
        return self._ring.nbytes() + (0 if self._tree is None else self._tree.nbytes())

    def add(self, batch: Batch) -> None:
        """Stores the valid rows, at the batch's `priority`, or else at the highest so far."""
        if self._ring.next_id and batch.policy != self._policy:
            raise ValueError(f"this buffer holds rows of {self._policy!r}, and cannot take {batch.policy!r}")
        if "importance_weight" in batch and "replay_id" not in batch:
            raise ValueError(
                "replay writes the field 'importance_weight' itself, so this batch's would be lost; "
                "give your own field another name"
            )
        self._policy = batch.policy
        if not self._fits:
            self._check_fits(self._ring.stored_fields(batch))
            self._fits = True
        if self._tree is None:
            self._ring.add(batch)
            return
        given = batch.priority if "priority" in batch else self._max_priority
        errors = _magnitudes(np.broadcast_to(given, batch.valid.shape)[batch.valid])
        taken, owners = self._ring.add(batch)
        slots, values = self._priorities(owners, errors)
        self._tree.set(np.concatenate([taken, slots]), np.concatenate([np.zeros(len(taken)), values]))

    def sample(self, batch_size: int, blocks: int = 1, beta: float | None = None) -> Batch:
        """Draws `blocks` batches of `batch_size` rows, with replacement, as the columns of one batch."""
        if not self._ring.rows:
            raise ValueError("the replay buffer is empty")
        count = batch_size // (self._spec.sequence_length or 1)
        if self._tree is None:
            fields = self._ring.read(self._ring.draw(self._rng, blocks * count))
        else:
            strata = (np.arange(count) + self._rng.random((blocks, count))) / count
            slots = self._tree.find(strata.ravel())
            weights = (self._tree.get(slots) / self._tree.smallest) ** -(self._spec.beta if beta is None else beta)
            fields = self._ring.read(slots)
            length = len(fields["valid"])
            fields["importance_weight"] = weights.astype(np.float32)[None].repeat(length, axis=0)
            fields["replay_id"] = (self._life << ROW_BITS | self._ring.ids(slots))[None].repeat(length, axis=0)
        return Batch.unchecked(fields, self._policy, blocks=blocks)

    def update_priorities(self, replay_ids: Ids, priorities: Array) -> int:
        """Takes the errors of sampled, valid rows. Returns how many were stale: overwritten, or lost in a restart."""
        assert self._tree is not None
        ids = replay_ids & (2**ROW_BITS - 1)
        current = (replay_ids >> ROW_BITS == self._life) & self._ring.holds(ids)
        self._tree.set(*self._priorities(ids[current] % self._ring.slots, _magnitudes(priorities[current])))
        return len(ids) - int(np.count_nonzero(current))

    def dump(self) -> Dump | None:
        """Its slots with their priorities, or None while it is empty. Nothing may be added until they are read."""
        if not self._ring.next_id:
            return None
        tree, alpha = self._tree, self._spec.alpha
        priority = self._ring.by_age(
            lambda slots: np.ones(len(slots)) if tree is None else tree.get(slots) ** (1 / alpha)
        )
        return {
            "policy": self._policy,
            "max_priority": self._max_priority,
            "sequence_length": self._spec.sequence_length,
            "rows": {**self._ring.dump(), "priority": priority},
        }

    def load(self, policy: str, max_priority: float, piece: Rows) -> None:
        """Appends one of `pieces()` to a shard that has only been loaded so far."""
        slots = self._ring.load(piece)
        self._policy, self._max_priority = policy, max(max_priority, self._max_priority)
        if self._tree is not None and (drawable := self._ring.drawable[slots]).any():
            self._tree.set(*self._priorities(slots[drawable], _magnitudes(piece["priority"][drawable])))

    def close(self) -> None:
        self._ring.close()

    def _make_ring(self) -> Ring:
        spec = self._spec
        if spec.sequence_length is not None:
            return SequenceRing(spec.capacity, spec.sequence_length)
        if spec.hindsight is None:
            return TransitionRing(spec.capacity)
        from flowrl.replay.hindsight.ring import HindsightRing  # It loads Gymnasium, which other shards do without.

        return HindsightRing(spec.capacity, spec.hindsight, self._rng, self._life << ROW_BITS)

    def _priorities(self, slots: Ids, errors: NDArray[np.float64]) -> tuple[Ids, NDArray[np.float64]]:
        """What the tree is to hold, given each row's slot and error."""
        if self._spec.sequence_length is not None:
            slots, errors = mix_by_slot(slots, errors, self._spec.priority_eta)
        errors = np.maximum(errors, MIN_PRIORITY)
        self._max_priority = float(errors.max(initial=self._max_priority))
        return slots, errors**self._spec.alpha

    def _check_fits(self, fields: Fields) -> None:
        spec = self._spec
        try:
            check_fits(
                fields,
                capacity=spec.capacity * spec.shards,
                sequence_length=spec.sequence_length,
                prioritized=spec.alpha > 0,
                parts=spec.shards,  # It cannot tell which of the others share its machine.
            )
        except ConfigError as error:
            raise ShardTooLargeError(f"{self._label}: {error}", actor=self._label) from None


def _magnitudes(errors: Array) -> NDArray[np.float64]:
    magnitudes: NDArray[np.float64] = np.abs(errors, dtype=np.float64)
    if not np.isfinite(highest := magnitudes.max(initial=0)):
        raise NonFiniteError(f"a replay priority is {highest}")
    return magnitudes
