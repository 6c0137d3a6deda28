"""Ray's actors, calls and objects, behind the dataflow's executor interface."""

from __future__ import annotations

import concurrent.futures
import logging
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

import ray
import ray.cloudpickle
import ray.exceptions

from flowrl.dataflow.executor import ActorRef, ActorSpec, Call, Shared
from flowrl.dataflow.host import Host
from flowrl.errors import ActorLostError, FlowrlError
from flowrl.runtime.session import SESSION

logger = logging.getLogger("flowrl")

INLINE_LIMIT_BYTES = 90_000
"""Ray stores an argument of over 100 KB again on every call, so larger values go by one shared object."""


class Packed(Shared):
    """A value that is pickled once, however many actors it goes to."""

    def __init__(self, value: Any) -> None:
        data = ray.cloudpickle.dumps(value)
        self._data: Any = data if len(data) <= INLINE_LIMIT_BYTES else ray.put(data)

    def get(self) -> Any:
        return pickle.loads(self._data if isinstance(self._data, bytes) else ray.get(self._data))


class RayCall(Call):
    def __init__(self, label: str, ref: Any) -> None:
        self._label = label
        self._ref = ref
        self._future: concurrent.futures.Future[Any] = ref.future()

    def done(self) -> bool:
        return self._future.done()

    def result(self, timeout_s: float | None = None) -> Any:
        try:
            return self._future.result(timeout_s)
        except ray.exceptions.RayTaskError as error:
            # A host returns its stages' errors as values, so this one arose in moving the data.
            if not isinstance(error.cause, ray.exceptions.RayError):
                raise FlowrlError(f"{self._label} could not send or receive a value: {error.cause!r}") from error
            raise ActorLostError(f"{self._label} lost an object ({type(error.cause).__name__})") from error
        except ray.exceptions.RaySystemError as error:
            raise FlowrlError(f"a reply of {self._label} could not be read: {error.client_exc!r}") from error
        except ray.exceptions.RayError as error:
            raise ActorLostError(f"{self._label} was lost ({type(error).__name__})") from error

    def on_done(self, callback: Callable[[], None]) -> None:
        self._future.add_done_callback(lambda _: callback())


class RayActor(ActorRef):
    def __init__(self, label: str, handle: Any, cpus: float) -> None:
        self.label = label
        self.handle = handle
        self._cpus = cpus

    def call(self, method: str, *args: Any) -> Call:
        return RayCall(self.label, getattr(self.handle, method).remote(*args))

    def kill(self) -> None:
        _reserved_cpus.pop(self, None)
        ray.kill(self.handle)


class RayHost(Host):
    """A host that first makes its process fit for the group's code."""

    def __init__(self, label: str, index: int, env_vars: Mapping[str, str], paths: list[str]) -> None:
        os.environ.update(env_vars)
        sys.path[:0] = [path for path in paths if path not in sys.path]
        super().__init__(label, index)
        self._label = label

    def __repr__(self) -> str:
        return getattr(self, "_label", "actor")  # Ray puts this before what the actor prints.


_RemoteHost: Any = ray.remote(RayHost)
_reserved_cpus: dict[RayActor, float] = {}
_group_cpus: dict[str, float] = {}


def spawn(spec: ActorSpec) -> RayActor:
    """Starts a host. On embedded Ray, it can import whatever the driver can."""
    if not any(actor.label.startswith(f"{spec.group}[") for actor in _reserved_cpus):
        _group_cpus[spec.group] = _cpus_for_group(spec)
    cpus = _group_cpus[spec.group]
    paths = [os.path.abspath(path) for path in sys.path] if SESSION.embedded else []
    options = {"num_cpus": cpus, "scheduling_strategy": "DEFAULT" if cpus else "SPREAD"}
    handle = _RemoteHost.options(**options).remote(spec.label, spec.index, spec.env_vars, paths)
    actor = RayActor(spec.label, handle, cpus)
    _reserved_cpus[actor] = cpus
    return actor


def _cpus_for_group(spec: ActorSpec) -> float:
    """What each actor reserves. Ray would leave those that do not fit pending for ever."""
    free = ray.cluster_resources().get("CPU", 0) - sum(_reserved_cpus.values())
    if spec.count * spec.cpus <= free:
        return spec.cpus
    logger.warning(
        "%d %s share %g free cores, so they will slow each other down; fewer may be faster",
        spec.count,
        spec.group,
        free,
    )
    return 0.0
