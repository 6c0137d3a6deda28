"""What a stage costs, and how the costs of gathering and of prioritized replay grow."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import flowrl

STAGES = 20
SAMPLE_ROWS = 512


def in_turns(
    sides: Sequence[Iterator[Any]],
    *,
    items: int,
    turns: int,
    untimed: int = 0,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Each side's median microseconds for an item. They take short turns, so that the machine's drift cancels."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(turns):
        for side, own in zip(sides, times, strict=True):
            _take(side, untimed)
            started = clock()
            _take(side, items)
            own.append(1e6 * (clock() - started) / items)
    return [statistics.median(own) for own in times]


def _take(side: Iterator[Any], items: int) -> None:
    for _ in itertools.islice(side, items):
        pass


class PassOn(flowrl.Operator[Any, Any]):
    def process(self, item: Any) -> Iterator[Any]:
        yield item


def stage() -> dict[str, float]:
    """The difference that many stages make to a stream of batches, with their own generators and their timing."""
    short = long = flowrl.Stream(itertools.repeat(flowrl.Batch(obs=np.zeros((2, 1)), reward=np.zeros((1, 1)))))
    for _ in range(STAGES):
        long = long | PassOn()
    without_us, with_us = in_turns([iter(short), iter(long)], items=500, turns=41)
    return {"stage_us": (with_us - without_us) / STAGES}


def gather(executor: str, shards: int, turns: int) -> dict[str, float]:
    """The CPU time of all the driver's threads for one small item. Inline, that includes the actor's side."""
    with contextlib.ExitStack() as cleanup:
        sides = []
        for count in (4, shards):
            actors = flowrl.Actors(int, count=count, executor=executor, placement=flowrl.Placement(cpus=0))
            results: Any = iter(flowrl.ParallelCalls(actors, "__int__") | flowrl.AsyncGather())
            sides.append(cleanup.enter_context(contextlib.closing(results)))
            _take(results, 4 * count)
        few_us, many_us = in_turns(sides, items=4 * shards, turns=turns, untimed=2 * shards, clock=time.process_time)
    return {"shards": shards, "few_us": few_us, "many_us": many_us, "ratio": many_us / few_us}


def priorities() -> dict[str, float]:
    """Draws from a full shard, and gives the drawn rows new priorities."""
    small_us, large_us = in_turns([_sample_and_update(10**5), _sample_and_update(10**7)], items=50, turns=21, untimed=5)
    return {"small_us": small_us, "large_us": large_us, "ratio": large_us / small_us}


def _sample_and_update(capacity: int) -> Iterator[object]:
    rng, shard = np.random.default_rng(0), flowrl.ReplayBuffer(capacity, priority_alpha=0.6).factory()(0, 0)
    length, columns = 100, 250
    batch = flowrl.Batch(
        obs=rng.random((length + 1, columns, 4), np.float32),
        action=np.zeros((length, columns), np.int32),
        reward=np.ones((length, columns), np.float32),
        priority=rng.random((length, columns)),
    )
    for _ in range(capacity // batch.rows):
        shard.add(batch)
    while True:
        ids = shard.sample(SAMPLE_ROWS).replay_id.ravel()
        yield shard.update_priorities(ids, rng.random(SAMPLE_ROWS))
