"""Lists the processes of a plan that has not started."""

from __future__ import annotations

from collections.abc import Iterator

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.resource import with_dependencies
from flowrl.dataflow.stream import AnyStream
from flowrl.rollout.group import WorkerGroup
from flowrl.runtime.placement.bundles import Group


def groups_of(plan: AnyStream, driver: Placement) -> Iterator[Group]:
    """The driver, then each group of actors on Ray, after the one that it is beside."""
    yield Group(None, 1, driver, 1.0)
    for group in with_dependencies(plan.resources.values()):
        if not isinstance(group, ActorGroup):
            continue
        if not group.executor.inline:
            yield Group(group.name, group.count, group.placement, group.cpus, _processes(group.placement.beside))
        if isinstance(group, WorkerGroup) and (envs := group.remote_envs_in_processes) is not None:
            placement, actors = envs.placement or Placement(), envs.actors_for(group.envs_per_worker)
            for index, process in enumerate(_processes(group)):
                anchors = [] if placement.beside is None else [process]
                yield Group(f"{group.name}[{index}].envs", actors, placement, 0.0, anchors)


def _processes(resource: object) -> list[tuple[str | None, int]]:
    if not isinstance(resource, ActorGroup):
        return [] if resource is None else [(None, 0)]
    return [(None, 0) if resource.executor.inline else (resource.name, index) for index in range(resource.count)]
