"""Ray's calls and objects, behind the dataflow's executor interface."""

from __future__ import annotations

import pickle
import re
import threading
from collections.abc import Callable
from typing import Any

import ray
import ray.cloudpickle
import ray.exceptions
from ray.actor import ActorMethod

from flowrl.dataflow.actors.executor import Call, Shared, TransferError
from flowrl.errors import ActorLostError, FlowrlError
from flowrl.runtime.ray_compat import Ref, on_completed
from flowrl.runtime.silence import SILENCE
from flowrl.runtime.wire import MAX_INLINE_BYTES, pack, unpack

# Ray gives the cause only as text. These word a message, and decide nothing.
_CAUSES = (
    (r"low on memory|memory pressure|OutOfMemoryError", "its node ran out of memory"),
    (r"node has died|node died|NodeDiedError|missed too many heartbeats|node was terminated", "its node died"),
    (r"worker process has died|process has exited|Worker exit type", "its process ended"),
    (r"ActorUnavailableError", "its process ended or cannot be reached"),
)


class Packed(Shared):
    """A value that is pickled once, however many actors it goes to.

    Ray stores a large argument again on every call, so a large value goes by one shared object. Ray fetches that from
    any node that has a copy, and waits 10, 20 and 40 s on one that is cut off. So once its maker has found a node cut
    off, it sends a new object, which that node has never had.
    """

    _data: bytes | Ref
    _not_on: frozenset[str] | None = None  # None for a small value, and in any process but its maker.

    def __init__(self, value: object, inline_limit_bytes: int = MAX_INLINE_BYTES) -> None:
        data = quick if isinstance(quick := pack(value), bytes) else ray.cloudpickle.dumps(value)
        self._data = data
        if len(data) > inline_limit_bytes:
            self._data, self._not_on = ray.put(data), SILENCE.cut_off()

    def __getstate__(self) -> dict[str, object]:
        if self._not_on is not None:
            assert not isinstance(self._data, bytes)
            if not (cut_off := SILENCE.cut_off()) <= self._not_on:
                self._data = ray.put(ray.get(self._data))
            self._not_on = cut_off  # A node that answers again may fetch the object from now on.
        return {"_data": self._data}

    def get(self) -> Any:
        return pickle.loads(self._data if isinstance(self._data, bytes) else ray.get(self._data))


class RayCall(Call):
    """A call that may be sent later, once its actor has room, and that can be failed without Ray's word.

    Ray announces every reply on one thread, so a reply is unpickled only by whoever reads it.
    """

    _settling = threading.Lock()

    def __init__(self, label: str) -> None:
        self._label = label
        self._ref: Ref | None = None
        self._outcome: Any = None
        self._callbacks: list[Callable[[], None]] | None = []  # None once it is done.
        self._pending = threading.Lock()
        self._pending.acquire()

    def send(self, entry: ActorMethod, method: str, args: tuple[object, ...]) -> None:
        """Sends it through a `RayHost`'s `enter`."""
        self._ref = ref = entry.remote(pack((method, args)))
        on_completed(ref, self._settle)

    def fail(self, error: BaseException) -> None:
        self._settle(error)

    def done(self) -> bool:
        return self._callbacks is None

    def succeeded(self) -> bool:
        return self.done() and not isinstance(self._outcome, BaseException)

    def wait(self, timeout_s: float | None = None) -> None:
        if self._callbacks is not None:
            if not self._pending.acquire(timeout=-1 if timeout_s is None else timeout_s):
                raise TimeoutError
            self._pending.release()

    def result(self, timeout_s: float | None = None) -> Any:
        self.wait(timeout_s)
        if isinstance(outcome := self._outcome, ray.exceptions.RayError):
            raise _translated(outcome, self._label) from outcome
        if isinstance(outcome, BaseException):
            raise outcome
        try:
            return unpack(outcome)
        except Exception as error:
            raise TransferError(f"a reply of {self._label} could not be read: {error!r}") from error

    def on_done(self, callback: Callable[[], None]) -> None:
        with self._settling:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return
        callback()

    def _settle(self, outcome: object) -> None:
        with self._settling:
            if (callbacks := self._callbacks) is None:
                return
            self._outcome, self._callbacks = outcome, None
        self._pending.release()
        for callback in callbacks:
            callback()
        self._ref = None


def _translated(error: ray.exceptions.RayError, label: str) -> FlowrlError:
    if isinstance(error, ray.exceptions.RayTaskError):
        # A host returns its stages' errors as values, so this one arose in moving the data.
        cause = error.cause
        if isinstance(cause, ray.exceptions.RayError) and not isinstance(cause, ray.exceptions.RaySystemError):
            return ActorLostError(f"{label} lost an object ({type(cause).__name__})")
        return TransferError(f"{label} could not send or receive a value: {cause!r}")
    if isinstance(error, ray.exceptions.RaySystemError):
        return TransferError(f"a reply of {label} could not be read: {error.client_exc!r}")
    if getattr(error, "actor_init_failed", False):
        return FlowrlError(f"{label} could not start; every node needs the same Python, flowrl and Ray. {error}")
    return ActorLostError(f"{label} was lost ({_cause(error)})")


def _cause(error: Exception) -> str:
    text = f"{type(error).__name__} {error}"
    return next((cause for pattern, cause in _CAUSES if re.search(pattern, text)), type(error).__name__)
