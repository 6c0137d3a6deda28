"""The step at which the branches of a `Concurrently` meet."""

from __future__ import annotations

from collections.abc import Mapping

from flowrl.dataflow.plan.schedules import Schedule
from flowrl.dataflow.plan.step import Branching, Site, Stages
from flowrl.dataflow.resource import Resource


class Merge(Branching):
    """A source whose items are those of its branches."""

    _name = "Concurrently"
    _merges = True

    def __init__(self, branches: Mapping[str, Stages], schedule: Schedule) -> None:
        self._branches = branches
        self.schedule = schedule

    def uses(self) -> tuple[Resource, ...]:
        return self.schedule.uses()

    def check(self, site: Site) -> None:
        self.schedule.check(self._branches)

    def __repr__(self) -> str:
        return f"Concurrently({self.schedule!r})"
