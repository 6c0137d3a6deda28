"""Actors that hold the user's own objects."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.placement import Placement
from flowrl.errors import ConfigError
from flowrl.limits import check_processes
from flowrl.runtime.executor import as_executor
from flowrl.runtime.locality import on_this_machine


class Actors(ActorGroup):
    """A group of actors that each hold one object of yours. `ParallelCalls` makes a stream of them.

    An object may have `receive(key, value)`, which gets what is passed to `publish`, and `close()`.

    Args:
        make: Called on each actor with its index, to make the object. A class will do.
        count: How many actors.
        executor: `"ray"`, `"inline"` or an executor.
        name: The resource's name.
        placement: What each reserves on a cluster, and where it goes. By default one core, anywhere.
        env_vars: Set in each actor's process before `make` is loaded. Inline actors ignore them.
        timeout_s: An actor that is silent for longer over one request counts as hung.
        max_restarts: How many lost or hung actors are replaced, in all, before the run fails.
    """

    def __init__(
        self,
        make: Callable[[int], object],
        *,
        count: int,
        executor: str | Executor = "ray",
        name: str = "actors",
        placement: Placement | None = None,
        env_vars: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        max_restarts: int = 100,
    ) -> None:
        if not callable(make):
            raise ConfigError(f"Actors takes a class or a function of the actor's index, not {make!r}")
        super().__init__(
            name,
            count=count,
            executor=as_executor(executor),
            placement=placement,
            env_vars=env_vars,
            timeout_s=timeout_s,
            max_restarts=max_restarts,
        )
        self._make = make

    def check(self) -> None:
        if not self.executor.inline and on_this_machine(self.executor):
            check_processes(self.name, self.count)

    def factory(self) -> Callable[[int, int], object]:
        make = self._make
        return lambda index, restart: make(index)
