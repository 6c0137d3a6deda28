"""The executor that puts each actor in a Ray process."""

from __future__ import annotations

from flowrl.dataflow.actors.executor import ActorRef, ActorSpec, Executor, Shared
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.errors import ConfigError, suggest
from flowrl.runtime.address import split_address
from flowrl.runtime.session import SESSION


class RayExecutor(Executor):
    """Runs each actor in a Ray process.

    Without an address, the executor uses the Ray that this process is connected to, or the cluster of the Ray job or
    actor that it runs in. If there is none, the executor starts a private Ray, and stops that Ray when the last run
    ends. To pay for the start only once, make several runs inside `with RayExecutor():`.

    The private Ray has the CPUs that this process may use, by its affinity (`taskset`, Slurm) and its cgroups' quotas.
    It listens on loopback only, and requires Ray's token, which is in `~/.ray/auth_token` and is made if missing. It
    starts no dashboard, no metrics and no usage reporting. Its processes end with this process, even if this process is
    killed.

    During a run, the driver checks every second that Ray's head and the raylet of its own node answer. If either has
    ended, the run saves and fails. A cluster's head may be restarted, so it gets 40 s to come back, as does a process
    that is only silent. That time is two thirds of Ray's `RAY_gcs_rpc_server_reconnect_timeout_s`, which you can set on
    the driver and the nodes. Any other node is given up after 20 s without an answer, and no actor is placed while a
    node's fate is undecided.

    Args:
        address: The cluster to attach to: `"auto"`, or the head's address, such as `"head-node:6379"`. This process
            must run on one of the cluster's nodes.

    Raises:
        ConfigError: `address` is neither `"auto"` nor of the form `HOST:PORT`.
    """

    def __init__(self, address: str | None = None) -> None:
        if address not in (None, "auto"):
            split_address(str(address))
        self.address = address

    def open(self) -> None:
        """Starts Ray or attaches to it, unless that has been done. Each call needs a matching `close()`.

        Raises:
            ConfigError: No cluster answers at the address.
        """
        SESSION.acquire(self.address)

    def close(self) -> None:
        """Undoes one `open()`. The last call stops a private Ray, and leaves any other Ray running."""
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
