"""Splits fragments so that each env's rows always reach the same shard."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import numpy as np

from flowrl.batch import Batch
from flowrl.trees import map_leaves


def split_by_env(batch: Batch, shards: int, workers: int | None) -> Iterator[tuple[int, Batch]]:
    """Yields shards with their columns, each part of one origin. The shards' numbers of envs differ by one at most.

    Where the number of workers is known, a shard gets neighbouring envs, so that a fragment has few parts.
    """
    start = 0
    for origin in batch.origins:
        count = len(origin.envs) if len(batch.origins) > 1 else batch.columns
        envs = origin.worker * count + np.arange(count)
        homes = (envs if workers is None else envs * shards // (workers * count)) % shards
        for shard in np.unique(homes).tolist():
            first, last = np.flatnonzero(homes == shard)[[0, -1]].tolist()
            step = shards if workers is None else 1
            columns = np.s_[:, start + first : start + last + 1 : step]
            fields = map_leaves(operator.itemgetter(columns), batch.fields)
            own = origin._replace(envs=origin.envs[first : last + 1 : step])
            yield shard, Batch.unchecked(fields, batch.policy, (own,))
        start += count
