"""Operators that fill a replay buffer, sample it, and keep its priorities."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Never

import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.actors.executor import Call
from flowrl.dataflow.actors.group import START_TIMEOUT_S, Invocation, ReplacedError, unwrap
from flowrl.dataflow.context import Context
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.step import Site
from flowrl.dataflow.sources import ParallelSource
from flowrl.errors import ActorLostError, ConfigError, check_count
from flowrl.learning.single_trainer import as_trainer
from flowrl.learning.trainer import Trainer
from flowrl.learning.transitions import as_transitions, outputs_for
from flowrl.ops.checks.replay import check_storing
from flowrl.ops.fragments import FragmentSource
from flowrl.ops.results import TrainResult, expect
from flowrl.replay.buffer import ReplayBuffer, ShardRef, Stored
from flowrl.replay.by_policy import PolicyShards
from flowrl.replay.frames import has_frames
from flowrl.replay.hindsight.routing import split_by_env
from flowrl.replay.shard import shard_of
from flowrl.trees import Array, Tree

MAX_OPEN_UPDATES = 16
"""Priority updates that may be on their way to the shards before `UpdatePriorities` waits for the oldest."""

FRAME_RUN = 16
"""A worker's consecutive fragments share frames, which are stored once only within a shard: so this many go to one."""


class InitialPriorities(Operator[Batch, Batch]):
    """Adds the field `priority` to each batch: the absolute `td_error` of each row under the learner's loss.

    The field has the shape [T, B], and is 0 for filler. The loss gets the rows in the layout in which `Replay` will
    sample them, with an `importance_weight` of 1. Before a gather, the operator runs on the workers, as in Ape-X, and
    uses the weights of each request as both the online and the target network.

    >>> from flowrl.testing import FakeLearner, fake_batches
    >>> batches = fake_batches(1, length=3, columns=1, episode_length=2)
    >>> [batch.priority[:, 0].tolist() for batch in InitialPriorities(FakeLearner())(batches)]
    [[1.0, 2.0, 0.0]]

    Args:
        learner: A learner or a `PolicyStore`, whose loss returns `td_error` among its outputs.
    """

    reads_only = True
    advice = "raise num_workers if there are idle cores, or use a smaller network"

    def __init__(self, learner: Trainer) -> None:
        self.learner = learner
        self._for_transitions = False

    def check(self, site: Site) -> None:
        stores = [one.step for one in site.plan if isinstance(one.step, StoreToReplay) and site in one.upstream()]
        self._for_transitions = bool(stores) and all(store.replay.sequence_length is None for store in stores)

    def process(self, item: Batch) -> Iterator[Batch]:
        expect(item, Batch, "put it before StoreToReplay")
        if (found := as_trainer(self.learner).loss_for(item.policy, self.context)) is not None:
            loss, weights = found
            sample = as_transitions(item) if self._for_transitions else item
            if "importance_weight" not in sample:
                sample = sample.replace(importance_weight=np.ones(sample.valid.shape, np.float32))
            priority = np.abs(_td_errors(outputs_for(item, sample, loss.outputs(weights, sample))))
            priority[~item.valid] = 0
            yield item.replace(priority=priority)


class StoreToReplay(Operator[Batch, Never]):
    """Sends each batch to a shard of a replay buffer, and yields nothing.

    Before a gather, rows go straight from a worker to a shard, without passing through the driver. On Ray workers the
    buffer therefore needs `num_shards`. A worker waits for one batch to be stored only when it has the next batch, and
    the buffer counts rows only once they are stored. Checkpoints do not save a batch that is on its way.

    The shards take turns, batch by batch. For images they take turns by runs of batches, because consecutive fragments
    share frames. With hindsight, all the rows of one env go to one shard, which needs whole episodes.

    Rows on their way to a shard that is lost count as `replay_rows_lost`. A replacement shard gets no rows until it has
    started, unless there is no other shard. A worker reports a shard as hung after half of the buffer's `timeout_s`, so
    that the waiting worker is not itself taken for hung.

    >>> replay = ReplayBuffer(100)
    >>> with replay:
    ...     list(StoreToReplay(replay)([Batch(obs=np.zeros((3, 2)), reward=np.ones((2, 2)))]))
    ...     replay.stored_rows
    []
    [4]

    Args:
        replay: The buffer to store to.

    Raises:
        ConfigError: `replay` is not a `ReplayBuffer`.
    """

    advice = "raise num_shards, or send fewer and longer fragments"

    def __init__(self, replay: ReplayBuffer) -> None:
        self.replay = _buffer(self, replay)
        self._workers: int | None = None

    def check(self, site: Site) -> None:
        if site.actors is not None and not site.actors.executor.inline and self.replay.executor.inline:
            raise site.error(
                f"it runs on {site.actors!r}, which cannot reach a buffer in the driver; "
                "give the buffer num_shards, or move this stage after the gather"
            )
        check_storing(site, self.replay)
        sources = [earlier.step for earlier in site.upstream() if isinstance(earlier.step, FragmentSource)]
        self._workers = sources[0].actors.count if len(sources) == 1 else None

    def setup(self, context: Context) -> None:
        self._sent: Counter[tuple[str, int | None]] = Counter()  # By policy, or each might keep to one shard.
        self._open: deque[tuple[ShardRef, bool, Stored, Call]] = deque()

    def process(self, item: Batch) -> tuple[()]:
        expect(item, Batch, "put it in the branch that collects")
        self._settle()
        for shard, part in self._route(item):
            stored = Stored(shard.shard, shard.restart, part.valid_rows, policy=part.policy)
            self._open.append((shard, shard.actor.starting(), stored, shard.actor.call("invoke", "add", (part,), {})))
        if self.context.shard is None or all(call.done() for *_, call in self._open):
            self._settle()  # On the driver it waits, so that a synchronous plan repeats exactly.
        return ()

    def flush(self) -> tuple[()]:
        self._settle()
        return ()

    def _route(self, item: Batch) -> Iterator[tuple[ShardRef, Batch]]:
        handle = self.replay.handle()
        if handle.homes is not None:
            if (shard := handle.shards[handle.homes[item.policy]]).actor.starting():
                self.context.count("replay_rows_lost", item.valid_rows)  # Waiting would hold the other policies up.
            else:
                yield shard, item
            return
        shards = [shard for shard in handle.shards if not shard.actor.starting()] or handle.shards
        if handle.keeps_episodes and item.origins:
            for index, part in split_by_env(item, len(handle.shards), self._workers):
                yield handle.shards[index] if handle.shards[index] in shards else shards[index % len(shards)], part
        else:
            yield shards[self._next_turn(item, handle.shard_capacity) % len(shards)], item

    def _next_turn(self, item: Batch, shard_capacity: int) -> int:
        if item.origins and has_frames(item.obs):
            worker = item.origins[0].worker
            run = max(1, min(FRAME_RUN, shard_capacity // item.rows))  # A longer one would overwrite itself.
            self._sent[item.policy, worker] += 1
            return worker + (self._sent[item.policy, worker] - 1) // run
        self._sent[item.policy, None] += 1
        return (self.context.shard or 0) + self._sent[item.policy, None] - 1

    def _settle(self) -> None:
        while self._open:
            self._wait_for(*self._open.popleft())

    def _wait_for(self, shard: ShardRef, starting: bool, stored: Stored, call: Call) -> None:
        on_driver, limit_s = self.context.shard is None, self.replay.timeout_s
        if limit_s is not None:
            limit_s = (START_TIMEOUT_S if starting else limit_s) if on_driver else limit_s / 2
        lost = None
        try:
            unwrap(call.result(limit_s))
        except (ActorLostError, TimeoutError) as error:
            self.context.count("replay_rows_lost", stored.rows)
            if starting and not on_driver:
                return  # It may just be slow to start. The driver says when that is over, with a new handle.
            lost = str(error) or f"{self.replay.name}[{shard.shard}] did not take a batch within {limit_s:g} s"
        self.context.notify(self.replay, stored._replace(lost=lost))


class Replay(ParallelSource[Batch]):
    """Yields one sample from a shard of a replay buffer for each request.

    The source runs on the buffer's shards, so a gather must follow it. A shard that is still warming up is never asked.
    A sample is a `Batch` with T = 1, which has each transition's observation to bootstrap from in `obs[1]`. If the
    buffer holds sequences, each column is one sequence instead. A sample from a prioritized buffer also has
    `importance_weight` and `replay_id` for every row.

    >>> from flowrl import SyncGather, Take
    >>> from flowrl.testing import fake_batches
    >>> with ReplayBuffer(100) as replay:
    ...     _ = list(StoreToReplay(replay)(fake_batches(2)))
    ...     [sample.obs.shape for sample in Replay(replay, batch_size=8) | SyncGather() | Take(1)]
    [(2, 8, 4)]

    Args:
        replay: The buffer to sample from.
        batch_size: The number of rows for each update. Each sequence counts as the buffer's `sequence_length`.
        updates_per_sample: The number of updates that one request draws rows for. The learner makes them in one call,
            which spreads the cost of the request, but the later updates do not see the priorities from the earlier
            ones.

    Raises:
        ConfigError: `replay` is not a `ReplayBuffer`, a count is below 1, or `batch_size` is not a multiple of the
            buffer's `sequence_length`.
    """

    advice = "raise num_shards or updates_per_sample"

    def __init__(self, replay: ReplayBuffer, *, batch_size: int, updates_per_sample: int = 1) -> None:
        super().__init__(_buffer(self, replay))
        self.replay = replay
        self.batch_size = check_count("Replay", "batch_size", batch_size)
        self.updates_per_sample = check_count("Replay", "updates_per_sample", updates_per_sample)
        if (length := replay.sequence_length) is not None and batch_size % length:
            raise ConfigError(
                f"Replay: batch_size={batch_size} counts rows, and {replay.name} holds sequences of {length}; "
                f"use a multiple, such as {max(1, round(batch_size / length)) * length}"
            )

    def not_ready(self, shard: int) -> str | None:
        replay = self.replay
        if replay.is_warm(shard):
            return None
        if replay.members[shard].ref.starting():  # This raises if it found no room, which nothing else would notice.
            return f"{replay.members[shard].label} to start"
        return f"{replay.name} to warm up ({sum(replay.stored_rows)} of {max(1, replay.warmup_rows)} rows stored)"

    def produce(self, actor: PolicyShards) -> Iterator[Batch]:
        if actor.rows():  # Another thread may have replaced the shard just as this request was made.
            yield actor.sample(self.batch_size, self.updates_per_sample)


class UpdatePriorities(Operator[TrainResult, TrainResult]):
    """Sets the priorities of the rows just trained on from their `td_error`, and yields each result unchanged.

    Put the operator after the `TrainOneStep` that trains on the buffer's samples. Rows that have been overwritten or
    lost in the meantime are skipped, and counted as `stale_priority_updates`. Checkpoints do not save updates that are
    on their way to a shard. With a uniform buffer, the operator does nothing.

    >>> from flowrl import SyncGather, Take, TrainOneStep
    >>> from flowrl.testing import FakeLearner, fake_batches
    >>> with ReplayBuffer(100, priority_alpha=0.6) as replay:
    ...     _ = list(StoreToReplay(replay)(fake_batches(2)))
    ...     train = Replay(replay, batch_size=8) | SyncGather() | TrainOneStep(FakeLearner())
    ...     [result.outputs["td_error"].shape for result in train | UpdatePriorities(replay) | Take(1)]
    [(1, 8)]

    Args:
        replay: The buffer that the samples came from.

    Raises:
        ConfigError: `replay` is not a `ReplayBuffer`.
    """

    driver_only = True
    advice = "raise updates_per_sample"

    def __init__(self, replay: ReplayBuffer) -> None:
        self.replay = _buffer(self, replay)

    def setup(self, context: Context) -> None:
        self._open: deque[tuple[Invocation, int]] = deque()

    def process(self, item: TrainResult) -> Iterator[TrainResult]:
        expect(item, TrainResult, "put it after TrainOneStep")
        if self.replay.priority_alpha > 0:
            if item.batch is None or "replay_id" not in item.batch:
                raise ValueError(f"the result's batch was not sampled from {self.replay.name}")
            valid = item.batch.valid & (item.batch.replay_id >= 0)  # Rows from a dataset have no place in the buffer.
            ids, errors = item.batch.replay_id[valid], _td_errors(item.outputs)[valid]
            shards = shard_of(ids)
            for shard in np.flatnonzero(np.bincount(shards)).tolist():
                own = shards == shard
                rows = int(np.count_nonzero(own))
                if self.replay.members[shard].ref.starting():  # Waiting for it would hold training up.
                    self.context.count("stale_priority_updates", rows)
                else:
                    call = self.replay.call(shard, "update_priorities", ids[own], errors[own], item.batch.policy)
                    self._open.append((call, rows))
            while self._open and (len(self._open) > MAX_OPEN_UPDATES or self._open[0][0].done()):
                self._settle()
        yield item

    def flush(self) -> tuple[()]:
        while self._open:
            self._settle()
        return ()

    def _settle(self) -> None:
        call, rows = self._open.popleft()
        try:
            stale = call.result()
        except ReplacedError:  # The rows were lost with their shard.
            stale = rows
        self.context.count("stale_priority_updates", stale)


def _buffer(step: object, replay: ReplayBuffer) -> ReplayBuffer:
    if not isinstance(replay, ReplayBuffer):
        raise ConfigError(f"{type(step).__name__} takes a ReplayBuffer, not {type(replay).__name__}")
    return replay


def _td_errors(outputs: Mapping[str, Tree]) -> Array:
    if "td_error" not in outputs:
        raise ValueError("priorities need the loss to return {'td_error': ...} among its outputs")
    return np.asarray(outputs["td_error"])
