"""The executor that puts each actor in a Ray process."""

from __future__ import annotations

from flowrl.dataflow.actors.executor import ActorRef, ActorSpec, Executor, Shared
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.errors import ConfigError, suggest
from flowrl.runtime.address import split_address
from flowrl.runtime.session import SESSION


class RayExecutor(Executor):
    """Runs actors on Ray.

    With no address it uses the Ray that this process is connected to, or else starts a private one that
    listens on loopback only, and stops it when the last run ends. To pay for that start only once, make
    several runs inside `with RayExecutor():`. Inside an actor or a Ray job, it uses that cluster.

    Args:
        address: A cluster to attach to, such as `auto` or `head-node:6379`.
    """

    def __init__(self, address: str | None = None) -> None:
        if address not in (None, "auto"):
            split_address(str(address))
        self.address = address

    def open(self) -> None:
        SESSION.acquire(self.address)

    def close(self) -> None:
        SESSION.release()

    def spawn(self, spec: ActorSpec, factory: Shared, restart: int) -> ActorRef:
        from flowrl.runtime.ray_actors import RayActor  # It imports Ray, which must wait until the session is open.

        return RayActor(spec, factory, restart)

    def share(self, value: object) -> Shared:
        from flowrl.runtime.ray_calls import Packed

        return Packed(value)

    def stash(self, value: object) -> Shared:
        from flowrl.runtime.ray_calls import Packed

        return Packed(value, inline_limit_bytes=0)

    def __repr__(self) -> str:
        return "ray"


def as_executor(executor: str | Executor) -> Executor:
    """Takes `"ray"`, `"inline"` or an executor."""
    if isinstance(executor, Executor):
        return executor
    kinds: dict[str, type[Executor]] = {"ray": RayExecutor, "inline": InlineExecutor}
    if executor not in kinds:
        raise ConfigError(f"unknown executor {executor!r}; {suggest(str(executor), kinds)}")
    return kinds[executor]()
