"""The step at which the branches of a `Concurrently` meet."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from flowrl.dataflow.plan.schedules import Schedule
from flowrl.dataflow.plan.step import Branching, Stages
from flowrl.dataflow.resource import Resource

if TYPE_CHECKING:
    from flowrl.dataflow.plan.wiring import Site


class Merge(Branching):
    """A source whose items are those of its branches."""

    _name = "Concurrently"

    def __init__(self, branches: Mapping[str, Stages], schedule: Schedule) -> None:
        self._branches = branches
        self.schedule = schedule

    def _prefix(self, outer: str, name: str, branch: str) -> str:
        return f"{outer}{branch}/"  # A stream has one source, so the branch's name is unique by itself.

    def uses(self) -> tuple[Resource, ...]:
        return self.schedule.uses()

    def check(self, site: Site) -> None:
        self.schedule.check(self._branches)

    def __repr__(self) -> str:
        return f"Concurrently({self.schedule!r})"
