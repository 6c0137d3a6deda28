"""Fragments in a plan: where they come from, the stage that puts them together, and their shape at any stage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from flowrl.batch import Batch
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.gathers import SyncGather
from flowrl.dataflow.plan.step import Site
from flowrl.dataflow.sources import ParallelSource
from flowrl.errors import ConfigError, check_count
from flowrl.learning.group.rows import at_hand, field_names, join
from flowrl.ops.results import expect
from flowrl.rollout.group import WorkerGroup
from flowrl.trees import State
from flowrl.visibility import as_built_in, internal, internal_attributes

if TYPE_CHECKING:
    from flowrl.envs.factory import Spaces


@internal_attributes("actors")
class FragmentSource(ParallelSource[Batch]):
    """What the later stages of a plan know of `ParallelRollouts`."""

    actors: WorkerGroup
    keeps_policy = True

    def __init__(self, workers: WorkerGroup, fragment_length: int) -> None:
        super().__init__(workers)
        if not isinstance(workers, WorkerGroup):
            raise ConfigError(f"ParallelRollouts takes RolloutWorkers, not {type(workers).__name__}")
        self.policy = workers.policy
        self.fragment_length = check_count("ParallelRollouts", "fragment_length", fragment_length)
        self.columns = workers.columns

    @property
    @internal
    def spaces(self) -> Spaces | None:
        """The spaces of the one policy that acts. None with many agents, and for fake workers."""
        return self.actors.spaces


class ConcatBatches(Operator[Batch, Batch]):
    """Joins fragments side by side into batches that have an exact number of rows.

    Fragments of the shape [T, B] become a batch of the shape [T, rows / T]. Each policy's fragments are joined
    separately. The operator's state is the fragments of the unfinished batches, which it yields as smaller batches when
    the input ends.

    >>> import numpy as np
    >>> fragment = Batch(obs=np.zeros((3, 2)), reward=np.zeros((2, 2)))
    >>> [batch.rows for batch in ConcatBatches(rows=8)([fragment] * 5)]
    [8, 8, 4]

    Args:
        rows: The number of rows in each batch, including filler. It must be a multiple of a fragment's rows, or the
            plan is refused.

    Raises:
        ConfigError: `rows` is not a whole number of at least 1.
    """

    keeps_policy = True
    keeps_length = True
    passes_references = True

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
            yield join(self._waiting.pop(item.policy))

    def flush(self) -> Iterator[Batch]:
        while self._waiting:
            yield join(self._waiting.pop(next(iter(self._waiting))))

    def held(self) -> int:
        return sum(map(len, self._waiting.values()))

    def get_state(self) -> State:
        return {"waiting": [batch for batches in self._waiting.values() for batch in at_hand(batches)]}

    def set_state(self, state: State) -> None:
        self._waiting = {}
        for batch in state["waiting"]:
            self._waiting.setdefault(batch.policy, []).append(batch)
        self._restored = set(self._waiting)

    def _fits(self, waiting: list[Batch], item: Batch) -> bool:
        room = self.rows - sum(batch.rows for batch in waiting)
        alike = (waiting[0].length, field_names(waiting[0])) == (item.length, field_names(item))
        # A batch that ended within a round would leave every later one with fragments of older weights.
        return alike and room >= item.rows and room % (item.rows * self._round_fragments) == 0

    def _problem(self, fragment_rows: int) -> str | None:
        if self.rows % fragment_rows == 0:
            return None
        nearest = max(1, round(self.rows / fragment_rows)) * fragment_rows
        return f"rows={self.rows}, but fragments have {fragment_rows} rows; use a multiple, such as {nearest}"


def known_shape(site: Site) -> tuple[int, int] | None:
    """The length and columns of the batches that reach a stage, where the wiring alone settles them."""
    if len(site.inputs) != 1:
        return None
    earlier = site.inputs[0]
    if isinstance(earlier.step, FragmentSource):
        return earlier.step.fragment_length, earlier.step.columns
    shape = known_shape(earlier) if as_built_in(earlier.step).keeps_length else None
    if shape is not None and isinstance(earlier.step, ConcatBatches):
        return shape[0], earlier.step.rows // shape[0]
    return shape
