"""Streams: immutable descriptions of a source and its stages. A plan is a stream."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeAlias, overload

from flowrl.dataflow.context import Item
from flowrl.dataflow.inspect import drawing
from flowrl.dataflow.plan import editing
from flowrl.dataflow.plan.aggregate import Aggregate
from flowrl.dataflow.plan.bases import BaseOperator, BaseParallelSource, Out, Source, T
from flowrl.dataflow.plan.gathers import Gather, Prefetch
from flowrl.dataflow.plan.schedules import Merge, Schedule
from flowrl.dataflow.plan.step import Stages, Step, name_steps, not_an_operator, unchain, walk
from flowrl.dataflow.plan.wiring import check_wiring, plan_resources
from flowrl.dataflow.runner.run import Run
from flowrl.errors import WiringError
from flowrl.visibility import internal, internal_attributes


@internal_attributes("stages")
class _Description(Generic[T]):
    """What plain and parallel streams have in common."""

    stages: Stages

    def _with(self, stages: Stages) -> Self:
        changed = object.__new__(type(self))
        changed.stages = stages
        return changed

    @property
    def resources(self) -> Mapping[str, Any]:
        """The resources that the stages use, by name."""
        return plan_resources(self.stages)

    @property
    def stage_names(self) -> list[str]:
        """Every stage's full name. Edits also take any unique ending, such as `TrainOneStep`."""
        return [name for name, _ in walk(self.stages)]

    def insert_before(self, stage: str, step: Step) -> Self:
        """A copy with `step` before the named stage. Before a gather, it runs on the actors."""
        return self._with(editing.splice(self.stages, stage, before=step))

    def insert_after(self, stage: str, step: Step) -> Self:
        """A copy with `step` after the named stage."""
        return self._with(editing.splice(self.stages, stage, after=step))

    def replace(self, stage: str, step: Step) -> Self:
        """A copy with `step` in the named stage's place."""
        return self._with(editing.splice(self.stages, stage, before=step, keep=False))

    def remove(self, stage: str) -> Self:
        """A copy without the named stage."""
        return self._with(editing.splice(self.stages, stage, keep=False))

    def check(self) -> None:
        """Raises `WiringError` if the stages do not fit together. Every run begins with this."""
        check_wiring(self.stages)

    def to_mermaid(self) -> str:
        """The plan as a Mermaid flowchart."""
        return drawing.to_mermaid(self.stages)

    def __iter__(self) -> Iterator[T]:
        """Starts a fresh run and yields its results. Leaving the loop closes all that the run started."""
        return Run(self.stages).results()

    def __repr__(self) -> str:
        return drawing.to_text(self.stages)

    def _repr_html_(self) -> str:
        return drawing.to_html(self.stages)


@internal_attributes("origin")
class Stream(_Description[T]):
    """A source and its stages, ending on the driver. Building one starts nothing; iterating runs it.

    >>> from flowrl import Map, Take
    >>> plan = Stream(range(10)) | Map(lambda n: n * n) | Take(3)
    >>> list(plan)
    [0, 1, 4]
    >>> list(plan.replace("Take", Take(4)))
    [0, 1, 4, 9]
    """

    origin: object = None
    """What `Config.plan_function` noted of the call that returned it. An edit, or `Stream(plan)`, drops it."""

    def __init__(self, items: Iterable[T]) -> None:
        self.stages = _stages_of(items)

    @overload
    def __or__(self, other: BaseOperator[T, Out]) -> Stream[Out]: ...
    @overload
    def __or__(self, other: Prefetch) -> Stream[T]: ...
    def __or__(self, other: BaseOperator[T, Out] | Prefetch) -> Stream[Item]:
        return self._with(_extended(self, other))


AnyStream: TypeAlias = Stream[Item]


class Parallel(Generic[T]):
    """Has its items on actors. What follows it with `|` runs there too, up to a gather."""

    def __iter__(self) -> Iterator[T]:
        """Starts a fresh run and yields its results. Leaving the loop closes all that the run started."""
        return iter(Stream(self))

    @overload
    def __or__(self, other: Gather) -> Stream[T]: ...
    @overload
    def __or__(self, other: BaseOperator[T, Out]) -> ParallelStream[Out]: ...
    @overload
    def __or__(self, other: Aggregate) -> ParallelStream[T]: ...
    def __or__(self, other: Step) -> Stream[Item] | ParallelStream[Item]:
        extended: ParallelStream[Item] = ParallelStream(_extended(self, other))
        return Stream(extended) if isinstance(other, Gather) else extended


class ParallelStream(_Description[T], Parallel[T]):
    """A stream with one shard on each actor. Its stages run on the actors, until a gather is added."""

    @internal
    def __init__(self, stages: Stages) -> None:
        self.stages = stages


class Concurrently(Stream[Item]):
    """Runs named branches side by side, and yields the items of all of them. It ends when all have ended.

    Args:
        schedule: `RoundRobin(...)` or `ReplayRatio(...)`. By default each branch goes as fast as it can.
        **branches: Streams, or any iterables. Their names qualify their stages' names.

    >>> sorted(Concurrently(small=[1, 2], large=[100]))
    [1, 2, 100]
    """

    def __init__(self, *, schedule: Schedule | None = None, **branches: Iterable[Item]) -> None:
        if not branches:
            raise WiringError("Concurrently needs at least one branch, as in Concurrently(name=stream)")
        if not isinstance(schedule, Schedule | None):
            raise WiringError(f"Concurrently: schedule must be a Schedule, as RoundRobin() is, not {schedule!r}")
        described = {name: _stages_of(branch) for name, branch in branches.items()}
        self.stages = name_steps([Merge(described, schedule or Schedule())])


def _extended(stream: Iterable[Item], step: object) -> Stages:
    if not isinstance(step, BaseOperator | Aggregate | Gather | Prefetch):
        raise not_an_operator(step)
    stages = _stages_of(stream)
    return stages + name_steps(unchain(step), beside=stages)


def _stages_of(items: Iterable[Item]) -> Stages:
    if isinstance(items, _Description):
        return items.stages
    if isinstance(items, BaseParallelSource | Source):
        return name_steps([items])
    if not isinstance(items, Iterable):
        raise WiringError(f"a stream's source must be iterable, not {type(items).__name__}")
    return name_steps([Source(items)])
