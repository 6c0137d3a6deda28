"""The pieces that a plan is described with, how they are named, and the one walk of the tree that they form."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self, TypeAlias

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.context import Item
from flowrl.dataflow.resource import Resource, held_resources
from flowrl.errors import WiringError
from flowrl.visibility import as_built_in, internal, internal_attributes

Packer: TypeAlias = Callable[[Item], Item]
"""Runs on an actor, and gives what is sent to the driver in an item's place."""


@internal_attributes("reads_only", "keeps_policy", "keeps_length", "passes_references")
class Step:
    """Anything that can stand in a plan: a source, an operator, a gather or a merge."""

    advice: str = ""
    """The remedy that the profile suggests if this stage is the bottleneck, such as `"lower num_samples"`."""

    reads_only: bool = False
    """Whether it never changes the resources that it uses."""

    keeps_policy: bool = False
    """Whether the batches that it yields are known to be under the policy that acted."""

    keeps_length: bool = False
    """Whether it is known to yield the rows of every batch that it takes, at the same length T."""

    passes_references: bool = False
    """Whether it is known to hand its items on without reading their arrays."""

    _arguments: str = ""
    _name: str | None = None

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        step = super().__new__(cls)
        shown = [_show(value) for value in args] + [f"{key}={_show(value)}" for key, value in kwargs.items()]
        object.__setattr__(step, "_arguments", ", ".join(shown))  # A subclass may be a frozen dataclass.
        return step

    def named(self, name: str) -> Self:
        """Returns a copy of the stage that has another name in plans, profiles and errors.

        Args:
            name: The name to use instead of the class's name.

        Raises:
            ValueError: The name is empty or contains a slash.
        """
        if not name or "/" in name:
            raise ValueError(f"a stage's name must be some text without '/', not {name!r}")
        renamed = copy.copy(self)
        object.__setattr__(renamed, "_name", name)
        return renamed

    @internal
    def uses(self) -> tuple[Resource, ...]:
        """The resources that this step declares: by default, those in its attributes."""
        return held_resources(self)

    @internal
    def check(self, site: Site) -> None:
        """Raises `WiringError` if the step cannot work at this place. Called before anything starts."""

    @internal
    def packer(self) -> Packer | None:
        """For a step that only sends its items on to other actors: what makes them cheap to pass through the driver."""
        return None

    def _group_after(self, upstream: ActorGroup | None) -> ActorGroup | None:
        """The group that it runs on, given that of the stage before it. None is the driver."""
        return upstream

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments})"


@dataclasses.dataclass(frozen=True)
class Stage:
    """A step with the name that it has in one branch. Edits never rename a stage."""

    name: str
    step: Step


Stages: TypeAlias = tuple[Stage, ...]


class Composite(Step):
    """Several steps in a row. In a plan it becomes one stage for each part."""

    parts: tuple[Step, ...] = ()


class Branching(Step):
    """A step that holds named branches of stages. They feed it if it merges, and otherwise it feeds them."""

    keeps_policy = passes_references = True

    _branches: Mapping[str, Stages]
    _merges = False


@dataclasses.dataclass(eq=False)
class Branch:
    """A row of stages at its place in a plan.

    Attributes:
        owner: The `Concurrently` or `Fork` that holds it. None for the plan's trunk.
        prefix: What goes before its stages' names, to make their full names.
    """

    name: str
    owner: Site | None
    prefix: str
    stages: Stages
    sites: list[Site] = dataclasses.field(default_factory=list)

    def outwards(self) -> Iterator[Branch]:
        """This branch, and each one around it, ending with the trunk."""
        yield self
        if self.owner is not None:
            yield from self.owner.branch.outwards()

    def plan_with(self, stages: Stages) -> Stages:
        """A copy of the whole plan, in which this branch has other stages."""
        if (owner := self.owner) is None:
            return stages
        changed = copy.copy(owner.step)
        assert isinstance(changed, Branching)
        changed._branches = {**changed._branches, self.name: stages}
        outer = list(owner.branch.stages)
        outer[owner.index] = Stage(outer[owner.index].name, changed)
        return owner.branch.plan_with(tuple(outer))


@dataclasses.dataclass(eq=False, repr=False)
class Site:
    """A step at its place in a plan.

    Attributes:
        name: The stage's full name.
        step: The source, operator or gather.
        actors: The group that it runs on, or None on the driver.
        plan: Every stage of the plan. Empty when an operator is tried alone, on a list.
        branch: The branch that it is in.
        index: Its position there.
        number: Its position in the plan as that is written, with a stage before its branches.
        inputs: The stages that hand it items.
        branches: Its own branches, if it is a `Concurrently` or a `Fork`.
    """

    name: str
    step: Step
    actors: ActorGroup | None
    plan: Sequence[Site]
    branch: Branch
    index: int
    number: int
    inputs: tuple[Site, ...]
    branches: list[Branch] = dataclasses.field(default_factory=list)

    def upstream(self) -> list[Site]:
        """Every stage that items pass before this one, nearest first."""
        found = list(self.inputs)
        for site in found:
            found += [earlier for earlier in site.inputs if earlier not in found]
        return found

    def packer(self) -> Packer | None:
        """The packer of the one stage that this stage's items go to, if none in between reads them."""
        later = [site for site in self.plan if self in site.inputs]
        if len(later) != 1:
            return None
        step = as_built_in(later[0].step)
        return later[0].packer() if step.passes_references else step.packer()

    def error(self, problem: str) -> WiringError:
        """An error that names this stage."""
        return WiringError(f"{self.name}: {problem}")


def locate(stages: Stages, prefix: str = "", *, whole_plan: bool = True) -> list[Site]:
    """Works out where each stage runs and what feeds it. Inputs come before the stages that they feed."""
    sites: list[Site] = []
    plan = sites if whole_plan else ()
    numbers = itertools.count()

    def visit(branch: Branch, tails: tuple[Site, ...], actors: ActorGroup | None) -> tuple[Site, ...]:
        """Tails are the stages whose items go on to the next."""
        for index, stage in enumerate(branch.stages):
            step, name = stage.step, branch.prefix + stage.name
            actors = step._group_after(actors)
            site = Site(name, step, actors, plan, branch, index, next(numbers), tails)
            branch.sites.append(site)
            merges = isinstance(step, Branching) and step._merges
            if isinstance(step, Branching):
                outer = branch.prefix if merges else f"{name}/"  # With one source, a branch's name is unique by itself.
                site.branches = [Branch(key, site, f"{outer}{key}/", inner) for key, inner in step._branches.items()]
            if merges:
                site.inputs += tuple(tail for inner in site.branches for tail in visit(inner, (), None))
            sites.append(site)
            tails = (site,)
            if site.branches and not merges:
                tails = tuple(tail for inner in site.branches for tail in visit(inner, (site,), actors))
        return tails

    visit(Branch("", None, prefix, stages), (), None)
    return sites


def as_written(sites: Iterable[Site]) -> list[Site]:
    """The sites in the order in which a plan is written: each before those in its branches."""
    return sorted(sites, key=lambda site: site.number)


def walk(stages: Stages, prefix: str = "") -> Iterator[tuple[str, Step]]:
    """Yields every step under its full name, those in branches included."""
    return ((site.name, site.step) for site in as_written(locate(stages, prefix)))


def name_steps(steps: Iterable[Step], beside: Stages = ()) -> Stages:
    """Gives each step a name that is free in its branch: `Map`, then `Map_2`, and so on."""
    taken = {stage.name for stage in beside}
    stages = []
    for step in steps:
        base = name = step._name or type(step).__name__
        number = 1
        while name in taken:
            number += 1
            name = f"{base}_{number}"
        taken.add(name)
        stages.append(Stage(name, step))
    return tuple(stages)


def unchain(step: Step) -> tuple[Step, ...]:
    """The steps that `step` stands for."""
    return step.parts if isinstance(step, Composite) else (step,)


def not_an_operator(value: object) -> WiringError:
    """The error for something that was put where an operator belongs."""
    if isinstance(value, type) and issubclass(value, Step):
        return WiringError(f"{value.__name__} is a class; write {value.__name__}(...) to make a stage of it")
    if isinstance(value, Step):
        return WiringError(f"{value!r} is not an operator; join it to a stream, as in source | operator | {value!r}")
    hint = "; wrap a function in Map(...)" if callable(value) else ""
    return WiringError(f"a plan's stages must be operators, not {type(value).__name__}{hint}")


def _show(value: object) -> str:
    if value is None or isinstance(value, bool | int | float | str | range | Resource):
        text = repr(value)
    elif isinstance(value, list | tuple) and len(value) <= 4:
        text = f"[{', '.join(map(_show, value))}]"
    else:
        text = str(getattr(value, "__name__", type(value).__name__))
    return text if len(text) <= 40 else text[:37] + "..."
