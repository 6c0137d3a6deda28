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
    """A group of actors, each of which holds one object of yours. `ParallelCalls` makes a stream from their methods.

    The object may define `receive(key, value)`, which gets the values that are passed to `publish`, and `close()`. When
    a run ends, the actors get 5 s to finish their requests and close. An actor that is killed cannot close its object.

    An actor that dies or hangs is replaced, and its object is made anew. The run fails if three replacements in a row
    are lost before their first reply.

    Args:
        make: A class or function that each actor calls with its index, to make its object.
        count: The number of actors.
        executor: `"ray"` for a process for each actor, `"inline"` to keep the objects in this process, or an executor.
        name: The name of this resource in the plan.
        placement: What each actor reserves on a cluster, and where it goes. By default one core, on any node.
        env_vars: Environment variables that are set in each actor's process before `make` is loaded. Inline actors
            ignore them.
        timeout_s: An actor that leaves a request unanswered for longer counts as hung. By default there is no limit. An
            actor's start does not count, and has its own limit of ten minutes.
        max_restarts: The number of lost or hung actors that are replaced, in all, before the run fails.

    Raises:
        ConfigError: `make` is not callable, or another argument is invalid.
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
