"""Ray's calls and objects, behind the dataflow's executor interface."""

from __future__ import annotations

import concurrent.futures
import contextlib
import pickle
import re
from collections.abc import Callable
from typing import Any

import ray
import ray.cloudpickle
import ray.exceptions

from flowrl.dataflow.executor import Call, Shared, TransferError
from flowrl.errors import ActorLostError, FlowrlError

INLINE_LIMIT_BYTES = 90_000
"""Ray stores an argument of over 100 KB again on every call, so larger values go by one shared object."""

_CAUSES = (
    (r"low on memory|memory pressure|OutOfMemoryError", "its node ran out of memory"),
    (r"node has died|node died|NodeDiedError|missed too many heartbeats|node was terminated", "its node died"),
    (r"worker process has died|process has exited|Worker exit type", "its process ended"),
    (r"ActorUnavailableError", "its process ended or cannot be reached"),
)


class Packed(Shared):
    """A value that is pickled once, however many actors it goes to."""

    def __init__(self, value: Any, inline_limit_bytes: int = INLINE_LIMIT_BYTES) -> None:
        data = ray.cloudpickle.dumps(value)
        self._data: Any = data if len(data) <= inline_limit_bytes else ray.put(data)

    def get(self) -> Any:
        return pickle.loads(self._data if isinstance(self._data, bytes) else ray.get(self._data))


class RayCall(Call):
    """A call that may be sent later, once its actor has room, and that can be failed without Ray's word."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def follow(self, ref: Any) -> None:
        """Takes its outcome from Ray's reference."""
        ref.future().add_done_callback(self._take)

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._outcome.set_exception(error)

    def done(self) -> bool:
        return self._outcome.done()

    def succeeded(self) -> bool:
        return self._outcome.done() and self._outcome.exception() is None

    def result(self, timeout_s: float | None = None) -> Any:
        try:
            return self._outcome.result(timeout_s)
        except ray.exceptions.RayTaskError as error:
            # A host returns its stages' errors as values, so this one arose in moving the data.
            if not isinstance(error.cause, ray.exceptions.RayError) or isinstance(
                error.cause, ray.exceptions.RaySystemError
            ):
                raise TransferError(f"{self._label} could not send or receive a value: {error.cause!r}") from error
            raise ActorLostError(f"{self._label} lost an object ({type(error.cause).__name__})") from error
        except ray.exceptions.RaySystemError as error:
            raise TransferError(f"a reply of {self._label} could not be read: {error.client_exc!r}") from error
        except ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", False):
                advice = "every node needs the same Python, flowrl and Ray"
                raise FlowrlError(f"{self._label} could not start; {advice}. {error}") from error
            raise ActorLostError(f"{self._label} was lost ({_cause(error)})") from error

    def on_done(self, callback: Callable[[], None]) -> None:
        self._outcome.add_done_callback(lambda _: callback())

    def _take(self, future: concurrent.futures.Future[Any]) -> None:
        # Ray's future and its reference hold each other, which would pin the reply until a collection.
        vars(future).pop("object_ref", None)
        if (error := future.exception()) is not None:
            self.fail(error)
        else:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                self._outcome.set_result(future.result())


def _cause(error: Exception) -> str:
    text = f"{type(error).__name__} {error}"
    return next((cause for pattern, cause in _CAUSES if re.search(pattern, text)), type(error).__name__)
