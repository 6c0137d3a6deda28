"""Operators that make fragments of experience and put them together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from flowrl.batch import Batch
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.aggregate import Aggregate
from flowrl.dataflow.plan.gathers import Gather, Prefetch, SyncGather
from flowrl.dataflow.plan.wiring import Site
from flowrl.dataflow.sources import ParallelSource
from flowrl.errors import ConfigError, check_count
from flowrl.ops.results import EPISODES, expect
from flowrl.ops.transfer import TransferToDevice

if TYPE_CHECKING:
    from flowrl.rollout.workers import RolloutWorkers


@runtime_checkable
class _WithEnv(Protocol):
    """Real workers. Fake ones have no env."""

    env: object


class ParallelRollouts(ParallelSource[Batch]):
    """Each request makes a worker step its envs, and yields one fragment: [fragment_length, its envs].

    Episodes run on across fragments. Step counts, finished episodes and what the normalizers need go back
    beside the fragment, so they are counted even if a later stage on the worker yields nothing.

    With many agents, a request yields as many fragments as it has completed, each of one policy.

    >>> from flowrl import ActorCritic, Policy, RolloutWorkers, SyncGather, Take
    >>> workers = RolloutWorkers("CartPole-v1", Policy("CartPole-v1", ActorCritic), envs_per_worker=4)
    >>> [batch.obs.shape for batch in ParallelRollouts(workers, fragment_length=8) | SyncGather() | Take(1)]
    [(9, 4, 4)]
    """

    advice = "raise num_workers if there are idle cores, or make the env or the network cheaper"

    def __init__(self, workers: RolloutWorkers, *, fragment_length: int) -> None:
        super().__init__(workers)
        if not hasattr(workers, "envs_per_worker"):
            raise ConfigError(f"ParallelRollouts takes RolloutWorkers, not {type(workers).__name__}")
        self.policy = workers.policy
        self.fragment_length = check_count("ParallelRollouts", "fragment_length", fragment_length)
        self.columns = workers.columns

    def check(self, site: Site) -> None:
        if isinstance(self.actors, _WithEnv):
            from flowrl.ops.checks.sizes import check_sizes  # It loads JAX, which a plan on fakes does without.

            check_sizes(site)

    def produce(self, actor: Any) -> Iterator[Batch]:
        fragment, context = actor.sample(self.fragment_length), self.context
        context.count("env_steps", fragment.env_steps)
        context.notify(self.actors, fragment.env_steps)
        if masked := {batch.policy for batch in fragment.batches if "action_mask" in batch}:
            context.notify(self.actors, masked)
        for name, amount in fragment.counts.items():
            context.count(name, amount)
        if fragment.episodes:
            context.count("episodes", len(fragment.episodes))
            context.record(EPISODES, fragment.episodes)
        for message in fragment.messages:
            context.notify(self.policy, message)
        if (level := self.policy.exploration.level_name) is not None:
            context.log(level, fragment.levels.mean())
        yield from fragment.batches


class ConcatBatches(Operator[Batch, Batch]):
    """Puts fragments side by side until they have `rows` rows, filler included, and yields them as one batch.

    Keeps the fragments of each policy's unfinished batch, and yields those as a smaller one at the end.

    >>> import numpy as np
    >>> fragment = Batch(obs=np.zeros((3, 2)), reward=np.zeros((2, 2)))
    >>> [batch.rows for batch in ConcatBatches(rows=8)([fragment] * 5)]
    [8, 8, 4]
    """

    def __init__(self, rows: int) -> None:
        self.rows = check_count("ConcatBatches", "rows", rows)
        self._waiting: dict[str, list[Batch]] = {}
        self._restored: set[str] = set()
        self._round_fragments = 1

    def check(self, site: Site) -> None:
        if (shape := known_shape(site)) is not None and (problem := self._problem(shape[0] * shape[1])):
            raise site.error(problem)
        if shape is not None and isinstance(site.inputs[0].step, SyncGather):
            workers = site.inputs[0].inputs[0].actors
            whole_rounds = workers is not None and self.rows % (shape[0] * shape[1] * workers.count) == 0
            self._round_fragments = workers.count if workers is not None and whole_rounds else 1

    def process(self, item: Batch) -> Iterator[Batch]:
        expect(item, Batch, "put it before the stage that trains")
        if problem := self._problem(item.rows):
            raise ConfigError(problem)
        waiting = self._waiting.setdefault(item.policy, [])
        if waiting and item.policy in self._restored and not self._fits(waiting, item):
            waiting.clear()  # They were saved before a resume changed the sizes.
        self._restored.discard(item.policy)
        waiting.append(item)
        rows = sum(batch.rows for batch in waiting)
        if rows > self.rows:
            raise ConfigError(f"fragments of {[batch.rows for batch in waiting]} rows do not add up to {self.rows}")
        if rows == self.rows:
            yield Batch.concatenate(self._waiting.pop(item.policy))

    def flush(self) -> Iterator[Batch]:
        while self._waiting:
            yield Batch.concatenate(self._waiting.pop(next(iter(self._waiting))))

    def held(self) -> int:
        return sum(map(len, self._waiting.values()))

    def get_state(self) -> dict[str, Any]:
        return {"waiting": [batch for batches in self._waiting.values() for batch in batches]}

    def set_state(self, state: dict[str, Any]) -> None:
        self._waiting = {}
        for batch in state["waiting"]:
            self._waiting.setdefault(batch.policy, []).append(batch)
        self._restored = set(self._waiting)

    def _fits(self, waiting: list[Batch], item: Batch) -> bool:
        room = self.rows - sum(batch.rows for batch in waiting)
        alike = (waiting[0].length, waiting[0].fields.keys()) == (item.length, item.fields.keys())
        # A batch that ended within a round would leave every later one with fragments of older weights.
        return alike and room >= item.rows and room % (item.rows * self._round_fragments) == 0

    def _problem(self, fragment_rows: int) -> str | None:
        if self.rows % fragment_rows == 0:
            return None
        nearest = max(1, round(self.rows / fragment_rows)) * fragment_rows
        return f"rows={self.rows}, but fragments have {fragment_rows} rows; use a multiple, such as {nearest}"


_KEEP_LENGTH = (Aggregate, Gather, Prefetch, TransferToDevice, ConcatBatches)


def known_shape(site: Site) -> tuple[int, int] | None:
    """The length and columns of the batches that reach a stage, where the wiring alone settles them."""
    if len(site.inputs) != 1:
        return None
    earlier = site.inputs[0]
    if isinstance(earlier.step, ParallelRollouts):
        return earlier.step.fragment_length, earlier.step.columns
    shape = known_shape(earlier) if isinstance(earlier.step, _KEEP_LENGTH) else None
    if shape is not None and isinstance(earlier.step, ConcatBatches):
        return shape[0], earlier.step.rows // shape[0]
    return shape
