"""What every drawing of a plan shows: its stages, where each runs, and its resources. Nothing is started."""

from __future__ import annotations

import dataclasses
from typing import Literal

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.plan.step import Site, Stages, as_written, locate
from flowrl.dataflow.plan.wiring import prefetch_threads
from flowrl.dataflow.resource import Resource, with_dependencies
from flowrl.errors import printable


@dataclasses.dataclass(frozen=True)
class Place:
    """Where stages run."""

    kind: Literal["driver", "thread", "actors"]
    label: str


class Outline:
    """A plan, miswired or not. `executor` stands for a run's choice for all actors.

    Attributes:
        sites: Every stage, after those that feed it.
        trunk: The stages that are in no branch.
        resources: The name and description of each.
    """

    def __init__(self, stages: Stages, executor: Executor | None) -> None:
        self.sites = locate(stages)
        self.trunk = [site for site in self.sites if site.branch.owner is None]
        used = with_dependencies(resource for site in as_written(self.sites) for resource in site.step.uses())
        self.resources = [(_name(one), _describe(one, executor)) for one in used]
        self._executor = executor
        self._threads = prefetch_threads(self.sites, executor)

    def place(self, site: Site) -> Place:
        if site.actors is not None:
            return Place("actors", f"{_name(site.actors)}: {_actors(site.actors, self._executor)}")
        if site in self._threads:
            return Place("thread", f"the thread of {one_line(self._threads[site].name)}")
        return Place("driver", "the driver")


def detail(site: Site) -> str:
    """A stage's arguments in brackets, after its class if its name does not tell that."""
    name, text = site.branch.stages[site.index].name, one_line(repr(site.step))
    return text.removeprefix(name) if text.startswith(f"{name}(") else f" = {text}"


def _actors(group: ActorGroup, chosen: Executor | None) -> str:
    executor = group.executor_under(chosen)
    parts = [f"{group.count} actor{'s' * (group.count > 1)} {'inline' if executor.inline else f'on {executor!r}'}"]
    default = vars(Placement())
    parts += [f"{name}={value!r}" for name in default if (value := vars(group.placement)[name]) != default[name]]
    return one_line(", ".join(parts))


def _describe(resource: Resource, chosen: Executor | None) -> str:
    kind = type(resource).__name__
    return f"{kind}, {_actors(resource, chosen)}" if isinstance(resource, ActorGroup) else kind


def _name(resource: Resource) -> str:
    return one_line(getattr(resource, "name", "(no name)"))


def one_line(text: str) -> str:
    """A user's text, with escapes for whatever would steer a terminal or break a line."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")
