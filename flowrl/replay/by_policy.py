"""What lives on each replay actor: a shard for each policy whose rows it has been given."""

from __future__ import annotations

import collections
import functools
from typing import Any

from numpy.typing import NDArray

from flowrl.batch import DEFAULT_POLICY, Batch
from flowrl.replay.ring import Ids
from flowrl.replay.rows import Rows
from flowrl.replay.shard import ReplayShard, ShardSpec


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

    def rows(self) -> int:
        return sum(shard.rows() for shard in self._shards.values())

    def nbytes(self) -> int:
        return sum(shard.nbytes() for shard in (*self._shards.values(), self._unused) if shard is not None)

    def add(self, batch: Batch) -> None:
        self._shard(batch.policy).add(batch)
        self._stored[batch.policy] += batch.valid_rows

    def sample(self, batch_size: int, blocks: int = 1, beta: float | None = None) -> Batch:
        """Rows of the policy that is furthest behind its share."""
        policy = self._most_owed(batch_size * blocks) if len(self._shards) > 1 else next(iter(self._shards), None)
        self._sampled[policy or DEFAULT_POLICY] += batch_size * blocks
        return self._shard(policy or DEFAULT_POLICY).sample(batch_size, blocks, beta)

    def update_priorities(self, replay_ids: Ids, priorities: NDArray[Any], policy: str = DEFAULT_POLICY) -> int:
        if policy not in self._shards:  # They were sampled before a restart.
            return len(replay_ids)
        return self._shards[policy].update_priorities(replay_ids, priorities)

    def dump(self) -> list[dict[str, Any]]:
        return [dump for shard in self._shards.values() if (dump := shard.dump()) is not None]

    def load(self, policy: str, max_priority: float, rows: Rows) -> int:
        self._stored[policy] = self._restored[policy] = self._shard(policy).load(policy, max_priority, rows)
        return self._stored[policy]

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
