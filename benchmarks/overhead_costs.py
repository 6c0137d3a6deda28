"""The CPU time that a fragment costs the driver on Ray, with and without an aggregator, for the capacity model.

The workers return a fragment made beforehand, with the counts and episodes that real ones send, and nothing trains.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
from overhead_growth import in_turns

import flowrl
from flowrl.ops.results import EPISODES

LENGTH = 32
NO_CORE = flowrl.Placement(cpus=0)
SIZES = {
    "cartpole": {"columns": 32, "obs": ((4,), np.float32), "weights": 9_000},
    "atari": {"columns": 8, "obs": ((84, 84, 4), np.uint8), "weights": 1_700_000},
}


def fragment(size: str) -> flowrl.Batch:
    (shape, dtype), rows = SIZES[size]["obs"], (LENGTH, SIZES[size]["columns"])
    numbers = {name: np.ones(rows, np.float32) for name in ("reward", "log_prob")}
    return flowrl.Batch(obs=np.ones((LENGTH + 1, rows[1], *shape), dtype), action=np.ones(rows, np.int32), **numbers)


class Canned(flowrl.ParallelSource[flowrl.Batch]):
    """With no size it yields None, which stands for the reply of a worker that stores to replay shards."""

    def __init__(self, actors: flowrl.Actors, size: str | None) -> None:
        super().__init__(actors)
        self.size = size

    def setup(self, context: flowrl.Context) -> None:
        self.batches = [] if self.size is None else [fragment(self.size)]

    def produce(self, actor: Any) -> Iterator[Any]:
        self.context.count("env_steps", 1024)
        self.context.count("episodes", 4)
        self.context.record(EPISODES, [flowrl.Episode(250.0, 250, actor, env, {}) for env in range(4)])
        yield from self.batches or [None]


def _weights(size: str) -> flowrl.Weights:
    parts = np.array_split(np.ones(SIZES[size]["weights"], np.float32), 12)
    return flowrl.Weights(0, {f"layers/{index}/kernel": part for index, part in enumerate(parts)}, {})


def _plan(workers: flowrl.Actors, size: str, *, stores: bool, aggregated: bool) -> flowrl.Stream[Any]:
    """One result for a fragment of each worker, after which new weights are published."""
    source: Any = Canned(workers, None if stores else size)
    join = flowrl.Chunk(workers.count) if stores else flowrl.ConcatBatches(workers.count * fragment(size).rows)
    if aggregated:
        stream = source | flowrl.Aggregate(workers, count=1, placement=NO_CORE) | join | flowrl.AsyncGather()
    else:
        stream = source | flowrl.AsyncGather() | join
    weights = _weights(size)
    return stream | flowrl.Tap(lambda _: workers.publish("weights", weights))


def _per_fragment(workers: flowrl.Actors, turns: int, size: str, *, stores: bool) -> dict[str, float]:
    from local_cluster import locate  # It imports Ray, which flowrl has to be the first to do.

    plans = [_plan(workers, size, stores=stores, aggregated=aggregated) for aggregated in (False, True)]
    items = 3 if size == "atari" else 8
    with contextlib.ExitStack() as cleanup:
        sides: list[Any] = [cleanup.enter_context(contextlib.closing(iter(plan))) for plan in plans]
        for side in sides:
            list(itertools.islice(side, 3))
        aggregator = psutil.Process(locate(plans[1].resources["aggregators"], 0)[1])
        before_s = sum(aggregator.cpu_times()[:2])
        direct_us, aggregated_us = in_turns(sides, items=items, turns=turns, untimed=2, clock=time.process_time)
        aggregator_us = 1e6 * (sum(aggregator.cpu_times()[:2]) - before_s) / (turns * (items + 2))
    per_round = {"direct_us": direct_us, "aggregated_us": aggregated_us, "aggregator_us": aggregator_us}
    return {name: value / workers.count for name, value in per_round.items()}


def _publishing(workers: flowrl.Actors, size: str) -> Iterator[object]:
    weights = _weights(size)
    while True:
        workers.publish("weights", weights)
        yield workers.call(0, "__int__").result()


def costs(count: int, turns: int) -> dict[str, Any]:
    """For `count` workers, and for one aggregator of as many."""
    with flowrl.Actors(int, count=count, placement=NO_CORE) as workers:
        found: dict[str, Any] = {
            "workers": count,
            "stored": _per_fragment(workers, turns, "cartpole", stores=True),
            "cartpole": _per_fragment(workers, turns, "cartpole", stores=False),
            "atari": _per_fragment(workers, turns, "atari", stores=False),
        }
        sides = [_publishing(workers, size) for size in SIZES]
        for size, call_us in zip(SIZES, in_turns(sides, items=10, turns=turns, clock=time.process_time), strict=True):
            sent = sum(leaf.nbytes for leaf in fragment(size).fields.values())
            found[size] |= {"bytes": sent, "weights_bytes": 4 * SIZES[size]["weights"], "new_weights_us": call_us}
    return found
