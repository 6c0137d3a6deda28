"""The driver's side of reading what a buffer's shards hold, a block at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

from flowrl.dataflow.actors.group import ActorGroup, ReplacedError
from flowrl.replay.by_policy import Part
from flowrl.replay.rows import Dump
from flowrl.replay.streamed import StreamedArray
from flowrl.trees import Array, Tree, map_leaves

_KEYS = itertools.count()


@contextlib.contextmanager
def open_dumps(group: ActorGroup, shards: Sequence[int]) -> Iterator[list[Dump]]:
    """A dump for each policy on each of these shards that answers. They take no new rows until the block ends."""
    key, dumps = next(_KEYS), []
    answered: set[int] = set()  # Those that have answered their latest call. Any other may hang.
    restarts = {shard: group.members[shard].restart for shard in shards}

    def read(shard: int, number: int, start: int, stop: int) -> Array:
        if (member := group.members[shard]).restart != restarts[shard]:
            raise ReplacedError(f"{member.label} was replaced while its rows were read")
        answered.discard(shard)
        block: Array = group.call(shard, "read_part", key, number, start, stop).result()
        answered.add(shard)
        return block

    def streamed(shard: int, leaf: Tree) -> Tree:
        if not isinstance(leaf, Part):
            return leaf
        return StreamedArray(leaf.shape, leaf.dtype, functools.partial(read, shard, leaf.number))

    try:
        for shard, call in [(shard, group.call(shard, "begin_dump", key)) for shard in shards]:
            with contextlib.suppress(ReplacedError):  # Its rows are gone, but the rest are still worth saving.
                dumps += map_leaves(functools.partial(streamed, shard), call.result())
                answered.add(shard)
        yield dumps
    finally:
        for shard, call in [(shard, group.call(shard, "end_dump", key)) for shard in shards]:
            if shard in answered and group.members[shard].restart == restarts[shard]:
                with contextlib.suppress(ReplacedError):
                    call.result()  # The rows that waited may be refused.
