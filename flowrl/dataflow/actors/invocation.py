"""A direct call of an actor's method, outside any stream."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from flowrl.dataflow.actors.executor import Call
from flowrl.dataflow.actors.member import Member
from flowrl.dataflow.failure import Failure
from flowrl.errors import ActorLostError

if TYPE_CHECKING:
    from flowrl.dataflow.actors.group import ActorGroup


class Invocation:
    """A direct call of an actor's method, made from the driver."""

    def __init__(self, group: ActorGroup, member: Member, call: Call) -> None:
        self._group = group
        self._member = member
        self._call = call
        self._submitted_at = time.monotonic()
        call.on_done(member.touch)  # The timeout of the calls behind this one starts when it has ended.

    def done(self) -> bool:
        """Whether `result()` would return or raise at once."""
        return self._call.done() or self._member.overdue(self._submitted_at, self._group.timeout_s)

    def result(self) -> Any:
        """Waits for the value.

        Raises:
            StageError: The method raised.
            ActorLostError: The actor died or hung. It has been replaced, and the call may be made again.
        """
        group, member = self._group, self._member
        while True:
            try:
                value = unwrap(self._call.result(min(group.timeout_s or 1.0, 1.0)))
            except TimeoutError:
                if not member.overdue(self._submitted_at, group.timeout_s):
                    continue
                reason = f"{member.label} did not answer a call in time"
            except ActorLostError as error:
                reason = str(error)
            else:
                member.fruitless = 0
                return value
            group.replace(member.index, member.restart, reason)
            raise ReplacedError(reason)


class ReplacedError(ActorLostError):
    """A call was lost with its actor, and a new actor stands in its place."""


def unwrap(value: Any) -> Any:
    """Returns what a host's method returned, or raises the failure that it reported."""
    if isinstance(value, Failure):
        raise value.to_error()
    return value
