"""What lives on each replay actor: a shard for each policy whose rows it has been given."""

from __future__ import annotations

import collections
import dataclasses
import functools

import numpy as np

from flowrl.batch import DEFAULT_POLICY, Batch
from flowrl.replay.rows import Dump, Rows
from flowrl.replay.shard import ReplayShard, ShardSpec
from flowrl.replay.streamed import MIN_STREAMED_BYTES, StreamedArray, map_streamed
from flowrl.replay.table import Ids
from flowrl.trees import Array


@dataclasses.dataclass(frozen=True)
class Part:
    """Stands in a dump for a large array, which `read_part` gives by its number."""

    number: int
    shape: tuple[int, ...]
    dtype: np.dtype


class PolicyShards:
    """Each policy has the whole capacity, and is sampled in proportion to the rows it has stored past its warm-up."""

    def __init__(self, spec: ShardSpec, warmup_rows: float, index: int, restart: int) -> None:
        self._make = functools.partial(spec, index, restart)
        self._warmup_rows = warmup_rows
        self._unused: ReplayShard | None = self._make()  # Now, so that one that cannot fit fails at the start.
        self._shards: dict[str, ReplayShard] = {}
        self._stored: collections.Counter[str] = collections.Counter()
        self._restored: collections.Counter[str] = collections.Counter()
        self._sampled: collections.Counter[str] = collections.Counter()
        self._dumps: dict[int, list[StreamedArray]] = {}
        self._waiting: list[Batch] = []

    def rows(self) -> int:
        return sum(shard.rows() for shard in self._shards.values())

    def nbytes(self) -> int:
        return sum(shard.nbytes() for shard in (*self._shards.values(), self._unused) if shard is not None)

    def add(self, batch: Batch) -> None:
        if self._dumps:  # Requests in flight still store rows, which would overwrite those that are being read.
            self._waiting.append(batch)
            return
        self._shard(batch.policy).add(batch)
        self._stored[batch.policy] += batch.valid_rows

    def sample(self, batch_size: int, blocks: int = 1, beta: float | None = None) -> Batch:
        """Rows of the policy that is furthest behind its share."""
        shards = self._shards
        policy = self._most_owed(batch_size * blocks) if len(shards) > 1 else next(iter(shards), DEFAULT_POLICY)
        self._sampled[policy] += batch_size * blocks
        return self._shard(policy).sample(batch_size, blocks, beta)

    def update_priorities(self, replay_ids: Ids, priorities: Array, policy: str = DEFAULT_POLICY) -> int:
        if policy not in self._shards:  # They were sampled before a restart.
            return len(replay_ids)
        return self._shards[policy].update_priorities(replay_ids, priorities)

    def begin_dump(self, key: int) -> list[Dump]:
        """Each policy's dump, with a `Part` for each large array. New rows wait until `end_dump(key)`."""
        parts = self._dumps[key] = []

        def describe(array: StreamedArray) -> Array | Part:
            if array.nbytes < MIN_STREAMED_BYTES:
                return array.whole()
            parts.append(array)
            return Part(len(parts) - 1, array.shape, array.dtype)

        return [map_streamed(describe, dump) for shard in self._shards.values() if (dump := shard.dump())]

    def read_part(self, key: int, number: int, start: int, stop: int) -> Array:
        return self._dumps[key][number][start:stop]

    def end_dump(self, key: int) -> None:
        self._dumps.pop(key, None)
        waiting, self._waiting = self._waiting, []
        for batch in waiting:
            self.add(batch)

    def load(self, policy: str, max_priority: float, piece: Rows, first: bool) -> int:
        """Takes one of `pieces()`. The first replaces the policy's rows. Returns how many valid rows it then has."""
        if first and policy in self._shards:
            self._shards.pop(policy).close()
        self._shard(policy).load(policy, max_priority, piece)
        self._stored[policy] = self._restored[policy] = self._shards[policy].rows()
        return self._stored[policy]

    def close(self) -> None:
        for shard in (*self._shards.values(), self._unused):
            if shard is not None:
                shard.close()

    def _shard(self, policy: str) -> ReplayShard:
        if policy not in self._shards:
            self._shards[policy], self._unused = self._unused or self._make(), None
        return self._shards[policy]

    def _most_owed(self, rows: int) -> str:
        holding = [policy for policy, shard in self._shards.items() if shard.rows()]
        warm = [policy for policy in holding if self._stored[policy] >= self._warmup_rows] or holding
        earned = {p: max(0.0, self._stored[p] - max(self._warmup_rows, self._restored[p])) for p in warm}
        per_row = (self._sampled.total() + rows) / (sum(earned.values()) or 1)
        return max(warm, key=lambda policy: earned[policy] * per_row - self._sampled[policy])
