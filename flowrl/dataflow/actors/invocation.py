"""A direct call of an actor's method, outside any stream."""

from __future__ import annotations

import time
from collections.abc import Callable

from flowrl.dataflow.actors.executor import Call
from flowrl.dataflow.actors.member import Member
from flowrl.dataflow.failure import Failure
from flowrl.dataflow.resource import Payload
from flowrl.errors import ActorLostError


class Invocation:
    """A direct call of an actor's method, made from the driver."""

    def __init__(
        self, member: Member, call: Call, timeout_s: float | None, replace: Callable[[int, int, str], None]
    ) -> None:
        self._timeout_s = timeout_s
        self._replace = replace
        self._member = member
        self._call = call
        self._submitted_at = time.monotonic()
        call.on_done(member.touch)  # The timeout of the calls behind this one starts when it has ended.

    def done(self) -> bool:
        """Whether `result()` would return or raise at once."""
        return self._call.done() or self._member.overdue(self._submitted_at, self._timeout_s)

    def result(self) -> Payload:
        """Waits for the value.

        Raises:
            StageError: The method raised.
            ActorLostError: The actor died or hung. It has been replaced, and the call may be made again.
        """
        member = self._member
        while True:
            try:
                value = unwrap(self._call.result(min(self._timeout_s or 1.0, 1.0)))
            except TimeoutError:
                if not member.overdue(self._submitted_at, self._timeout_s):
                    continue
                reason = f"{member.label} did not answer a call in time"
            except ActorLostError as error:
                reason = str(error)
            else:
                member.fruitless = 0
                return value
            self._replace(member.index, member.restart, reason)
            raise ReplacedError(reason)


class ReplacedError(ActorLostError):
    """A call was lost with its actor, and a new actor stands in its place."""


def unwrap(value: Payload) -> Payload:
    """Returns what a host's method returned, or raises the failure that it reported."""
    if isinstance(value, Failure):
        raise value.to_error()
    return value
