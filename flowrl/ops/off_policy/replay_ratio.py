"""The schedule that ties training from replay to collecting for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flowrl.dataflow.plan.schedules import Schedule, Scheduled
from flowrl.dataflow.plan.step import Stages, walk
from flowrl.errors import WiringError, check_positive
from flowrl.ops.off_policy.replay import Replay, StoreToReplay
from flowrl.replay.buffer import ReplayBuffer
from flowrl.trees import State


class ReplayRatio(Schedule):
    """Schedules the branches of a `Concurrently` so that training samples a fixed number of rows for each row stored.

    Each shard of the buffer has its own credit. Storing rows past the warm-up earns credit, a request for a sample
    spends it, and a restart of the shard clears it. A fixed ratio between the branches' requests would not do, because
    it would wait for ever on a shard that restarts empty. A checkpoint saves the credits.

    A shard is asked only when it has the credit for a whole request, and the branches that store pause while any shard
    has that much. If the samples pass a `SyncGather`, storing also waits until the sample has been trained on, so that
    a synchronous plan repeats exactly. Other branches are not held back. With many policies, each policy earns credit
    past its own warm-up, and a shard samples the policies in proportion to what they have earned.

    >>> from flowrl import Concurrently, Stream, SyncGather
    >>> from flowrl.testing import fake_batches
    >>> replay = ReplayBuffer(100, warmup_rows=8)
    >>> plan = Concurrently(
    ...     collect=Stream(fake_batches(3, episode_length=100)) | StoreToReplay(replay),  # 8 rows in each.
    ...     train=Replay(replay, batch_size=4) | SyncGather(),
    ...     schedule=ReplayRatio(replay, rows_per_env_step=2),
    ... )
    >>> sum(sample.rows for sample in plan)
    32

    Args:
        replay: The buffer. One branch must store to it, and another must begin with `Replay` of it.
        rows_per_env_step: The number of rows to sample for each row that is stored past the warm-up.

    Raises:
        ConfigError: `rows_per_env_step` is not above 0.
    """

    def __init__(self, replay: ReplayBuffer, *, rows_per_env_step: float) -> None:
        self.replay = replay
        self.rows_per_env_step = check_positive("ReplayRatio", "rows_per_env_step", rows_per_env_step)

    def check(self, branches: Mapping[str, Stages]) -> None:
        storing, sampling = self._with(StoreToReplay, branches), self._with(Replay, branches)
        if not storing or not sampling or storing & sampling:
            raise WiringError(
                f"ReplayRatio needs one branch with StoreToReplay({self.replay!r}), "
                f"and another that begins with Replay({self.replay!r})"
            )

    def setup(self, branches: Mapping[str, Stages], sources: Mapping[str, Sequence[Scheduled]]) -> None:
        self._storing = self._with(StoreToReplay, branches)
        self._costs: dict[Scheduled, int] = {
            source: step.batch_size * step.updates_per_sample
            for branch in sources.values()
            for source in branch
            if isinstance(step := source.source, Replay) and step.replay is self.replay
        }
        # Rows from before this run, in a buffer that was kept or restored, have earned nothing in it.
        self._spent = {self._life(shard): self._earned(shard) for shard in range(self.replay.count)}

    def is_open(self, branch: str) -> bool:
        if branch not in self._storing:
            return True
        for source in self._costs:
            if source.ended:
                continue
            if source.synchronous and source.in_flight:
                return False
            for shard in range(self.replay.count):
                if self.allows(source, shard):
                    return False
        return True

    def allows(self, source: Scheduled, shard: int) -> bool:
        return source not in self._costs or self._credit(shard) >= self._costs[source]

    def submitted(self, branch: str, source: Scheduled, shards: Sequence[int]) -> None:
        if source in self._costs:
            for life in map(self._life, shards):
                self._spent[life] = self._spent.get(life, 0.0) + self._costs[source]

    def explain(self, branch: str) -> str:
        if branch in self._storing:
            return f"training to catch up with {self!r}"
        return f"more rows to be stored, under {self!r}"

    def get_state(self) -> State:
        return {"credit": [self._credit(shard) for shard in range(self.replay.count)]}

    def set_state(self, state: State) -> None:
        if len(state["credit"]) == self.replay.count:
            for shard, credit in enumerate(state["credit"]):
                self._spent[self._life(shard)] = max(0.0, self._earned(shard) - credit)

    def _life(self, shard: int) -> tuple[int, int]:
        return shard, self.replay.members[shard].restart

    def _earned(self, shard: int) -> float:
        return self.rows_per_env_step * self.replay.rows_past_warmup(shard)

    def _credit(self, shard: int) -> float:
        return self._earned(shard) - self._spent.get(self._life(shard), 0.0)

    def _with(self, kind: type[Replay | StoreToReplay], branches: Mapping[str, Stages]) -> set[str]:
        return {
            name
            for name, stages in branches.items()
            if any(isinstance(step, kind) and step.replay is self.replay for _, step in walk(stages))
        }

    def __repr__(self) -> str:
        return f"ReplayRatio({self.replay!r}, rows_per_env_step={self.rows_per_env_step:g})"
