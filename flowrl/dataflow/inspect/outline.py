"""What every drawing of a plan shows: its stages, where each runs, and its resources. Nothing is started."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.plan.gathers import Prefetch
from flowrl.dataflow.plan.merge import Merge
from flowrl.dataflow.plan.step import Branching, Stages, Step, walk
from flowrl.dataflow.plan.wiring import Site, locate
from flowrl.dataflow.resource import Resource, with_dependencies
from flowrl.errors import printable


@dataclasses.dataclass(frozen=True)
class Place:
    """Where stages run."""

    kind: Literal["driver", "thread", "actors"]
    label: str


DRIVER = Place("driver", "the driver")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Box:
    """One stage.

    Attributes:
        name: Its full name, which edits take.
        detail: Its arguments in brackets, after its class if its name does not tell that.
        merges: Whether its branches come before it, as in `Concurrently`, and not after it, as in `Fork`.
    """

    name: str
    detail: str
    place: Place
    branches: Mapping[str, tuple[Box, ...]]
    merges: bool


@dataclasses.dataclass(frozen=True)
class Outline:
    """A plan's stages, and the name and description of each of its resources."""

    boxes: tuple[Box, ...]
    resources: tuple[tuple[str, str], ...]


def outline(stages: Stages, executor: Executor | None = None) -> Outline:
    """Describes a plan, miswired or not. `executor` stands for a run's choice for all actors."""
    places = _places(locate(stages), executor)

    def boxes(branch: Stages, prefix: str) -> Iterator[Box]:
        for stage in branch:
            step = stage.step
            inner = {}
            if isinstance(step, Branching):
                inner = {k: tuple(boxes(v, step._prefix(prefix, stage.name, k))) for k, v in step._branches.items()}
            yield Box(
                name=one_line(prefix + stage.name),
                detail=_detail(stage.name, step),
                place=places[prefix + stage.name],
                branches={one_line(key): value for key, value in inner.items()},
                merges=isinstance(step, Merge),
            )

    used = with_dependencies(resource for _, step in walk(stages) for resource in step.uses())
    return Outline(tuple(boxes(stages, "")), tuple((_name(one), _describe(one, executor)) for one in used))


def _places(sites: list[Site], executor: Executor | None) -> dict[str, Place]:
    places: dict[str, Place] = {}
    for site in reversed(sites):  # A Prefetch comes before its upstream, so the nearest one has the last word.
        places.setdefault(site.name, DRIVER)
        if site.actors is not None:
            places[site.name] = Place("actors", f"{_name(site.actors)}: {_actors(site.actors, executor)}")
        elif isinstance(site.step, Prefetch):
            upstream = site.upstream()
            executors = [executor, *(_executor(other.actors, executor) for other in upstream if other.actors)]
            if not any(each and each.inline for each in executors):
                thread = Place("thread", f"the thread of {one_line(site.name)}")
                places.update((other.name, thread) for other in upstream)
    return places


def _executor(group: ActorGroup, chosen: Executor | None) -> Executor:
    # `group.executor` keeps the choice of its last run, which says nothing about the next.
    return group.executor if group.running else chosen or group.own_executor


def _actors(group: ActorGroup, chosen: Executor | None) -> str:
    executor = _executor(group, chosen)
    parts = [f"{group.count} actor{'s' * (group.count > 1)} {'inline' if executor.inline else f'on {executor!r}'}"]
    default = Placement()
    for field in dataclasses.fields(default):
        if (value := getattr(group.placement, field.name)) != getattr(default, field.name):
            parts.append(f"{field.name}={value!r}")
    return one_line(", ".join(parts))


def _describe(resource: Resource, chosen: Executor | None) -> str:
    kind = type(resource).__name__
    return f"{kind}, {_actors(resource, chosen)}" if isinstance(resource, ActorGroup) else kind


def _detail(name: str, step: Step) -> str:
    text = one_line(repr(step))
    return text.removeprefix(name) if text.startswith(f"{name}(") else f" = {text}"


def _name(resource: Resource) -> str:
    return one_line(getattr(resource, "name", "(no name)"))


def one_line(text: str) -> str:
    """A user's text, with escapes for whatever would steer a terminal or break a line."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")
