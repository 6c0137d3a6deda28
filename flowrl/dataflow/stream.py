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
        """The resources that the stages use, by name, such as `"workers"` and `"learner"`."""
        return plan_resources(self.stages)

    @property
    def stage_names(self) -> list[str]:
        """The full name of every stage, in the order in which the plan is written.

        A stage is named after its class, unless `.named()` gave it a name. A second stage of the same name in one
        branch gets a number, as in `Map_2`, and a branch adds a prefix, as in `train/TrainOneStep`. Edits accept a full
        name or any unique ending after a slash, such as `TrainOneStep`. Edits never rename a stage, so an edited plan
        can resume a checkpoint of the original.
        """
        return [name for name, _ in walk(self.stages)]

    def insert_before(self, stage: str, step: Step) -> Self:
        """Returns a copy of the plan with a stage added before another. The copy shares the plan's resources.

        Args:
            stage: The name of an existing stage. If that stage is a gather, the new stage runs on the actors.
            step: The stage to add, or a chain of operators.

        Raises:
            WiringError: No stage or several stages have that name, or `step` is not a stage.
        """
        return self._with(editing.splice(self.stages, stage, before=step))

    def insert_after(self, stage: str, step: Step) -> Self:
        """Returns a copy of the plan with a stage added after another. The copy shares the plan's resources.

        Args:
            stage: The name of an existing stage.
            step: The stage to add, or a chain of operators.

        Raises:
            WiringError: No stage or several stages have that name, or `step` is not a stage.
        """
        return self._with(editing.splice(self.stages, stage, after=step))

    def replace(self, stage: str, step: Step) -> Self:
        """Returns a copy of the plan with one stage replaced. The copy shares the plan's resources.

        Args:
            stage: The name of the stage to take out.
            step: The stage to put in its place, or a chain of operators.

        Raises:
            WiringError: No stage or several stages have that name, or `step` is not a stage.
        """
        return self._with(editing.splice(self.stages, stage, before=step, keep=False))

    def remove(self, stage: str) -> Self:
        """Returns a copy of the plan without one stage. The copy shares the plan's resources.

        Args:
            stage: The name of the stage to take out.

        Raises:
            WiringError: No stage or several stages have that name, or the stage is the only one in its branch.
        """
        return self._with(editing.splice(self.stages, stage, keep=False))

    def check(self) -> None:
        """Checks that the stages fit together, without starting anything. Every run begins with this check.

        The mistakes that the check finds include these:

        - A source on actors has no gather, or has two.
        - A stage or a resource that must stay on the driver comes before a gather.
        - A function reaches a resource that no stage declares, or reaches any resource from an actor.
        - Two resources have the same name.
        - A broadcast or a target network follows a learner that no stage trains.
        - Two learners broadcast the weights of one `Policy`.
        - A broadcast goes to workers that neither act with that policy nor run a stage that uses the learner.
        - A batch's rows are not a whole number of fragments, or the minibatches do not divide a batch.
        - `Prefetch` comes after a `SyncGather`, or has one learner on both sides.
        - `Aggregate` comes before a `SyncGather`, after the gather, or after `Replay`.
        - `Evaluate` is given the training workers.

        Raises:
            WiringError: For the first mistake. The message names the stage and the remedy.
        """
        check_wiring(self.stages)

    def to_mermaid(self) -> str:
        """Returns the text of a Mermaid flowchart of the plan."""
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
    """A source and the stages after it, whose items end up on the driver. Every plan is a stream.

    A stream is an immutable description, and building one starts nothing. `stream | operator` and the editing methods
    return new streams. Iterating over a stream starts a fresh run, and leaving the loop closes everything that the run
    started.

    >>> from flowrl import Map, Take
    >>> plan = Stream(range(10)) | Map(lambda n: n * n) | Take(3)
    >>> list(plan)
    [0, 1, 4]
    >>> list(plan.replace("Take", Take(4)))
    [0, 1, 4, 9]

    Args:
        items: Any iterable, which is read on the driver. A checkpoint does not save the position in it, so a resumed
            run reads the iterable from the start.

    Raises:
        WiringError: `items` is not iterable.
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
    """A source and the stages after it that run on every actor of a group, before a gather has been added.

    Joining a `ParallelSource` to an operator with `|` makes a parallel stream. Adding `SyncGather` or `AsyncGather`
    turns it into a `Stream`, which can be run.
    """

    @internal
    def __init__(self, stages: Stages) -> None:
        self.stages = stages


class Concurrently(Stream[Item]):
    """Runs several streams side by side, and yields the items of all of them until all have ended.

    The schedule decides which branch may send its next request. A schedule never holds back a reply, so a paused branch
    cannot block the others. A checkpoint saves the schedule's state.

    >>> sorted(Concurrently(small=[1, 2], large=[100]))
    [1, 2, 100]

    Args:
        schedule: A `RoundRobin` or a `ReplayRatio`. By default, each branch goes as fast as it can.
        **branches: A stream, or any iterable, under each branch's name. The name becomes a prefix of the names of the
            branch's stages, as in `train/TrainOneStep`.

    Raises:
        WiringError: There is no branch, a branch is not iterable, or `schedule` is not a schedule.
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
