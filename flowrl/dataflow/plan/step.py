"""The pieces that a plan is described with, and how they are named."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from flowrl.dataflow.resource import Resource, held_resources
from flowrl.visibility import internal, internal_attributes

if TYPE_CHECKING:
    from flowrl.dataflow.plan.wiring import Site


@internal_attributes("reads_only", "keeps_policy", "keeps_length")
class Step:
    """Anything that can stand in a plan: a source, an operator, a gather or a merge."""

    advice: str = ""
    """What to change when the profile finds this step to be the bottleneck."""

    reads_only: bool = False
    """Whether it never changes the resources that it uses."""

    keeps_policy: bool = False
    """Whether the batches that it yields are known to be under the policy that acted."""

    keeps_length: bool = False
    """Whether it is known to yield the rows of every batch that it takes, at the same length T."""

    _arguments: str = ""
    _name: str | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        step = super().__new__(cls)
        shown = [_show(value) for value in args] + [f"{key}={_show(value)}" for key, value in kwargs.items()]
        object.__setattr__(step, "_arguments", ", ".join(shown))  # A subclass may be a frozen dataclass.
        return step

    def named(self, name: str) -> Self:
        """A copy that goes by `name` in plans, profiles and errors, instead of its class's name."""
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

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments})"


@dataclasses.dataclass(frozen=True)
class Stage:
    """A step with the name that it has in one branch. Edits never rename a stage."""

    name: str
    step: Step


Stages: TypeAlias = tuple[Stage, ...]


class Branching(Step):
    """A step that holds named branches of stages."""

    keeps_policy = True

    _branches: Mapping[str, Stages]

    def _prefix(self, outer: str, name: str, branch: str) -> str:
        """What goes before the names in a branch, given this stage's own prefix and name."""
        return f"{outer}{name}/{branch}/"

    def _with_branch(self, branch: str, stages: Stages) -> Self:
        """A copy in which one branch has other stages."""
        changed = copy.copy(self)
        changed._branches = {**self._branches, branch: stages}
        return changed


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


def walk(stages: Stages, prefix: str = "") -> Iterator[tuple[str, Step]]:
    """Yields every step under its full name, those in branches included."""
    for stage in stages:
        yield prefix + stage.name, stage.step
        if isinstance(stage.step, Branching):
            for branch, inner in stage.step._branches.items():
                yield from walk(inner, stage.step._prefix(prefix, stage.name, branch))


def _show(value: object) -> str:
    if value is None or isinstance(value, bool | int | float | str | range | Resource):
        text = repr(value)
    elif isinstance(value, list | tuple) and len(value) <= 4:
        text = f"[{', '.join(map(_show, value))}]"
    else:
        text = str(getattr(value, "__name__", type(value).__name__))
    return text if len(text) <= 40 else text[:37] + "..."
