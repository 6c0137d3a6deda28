"""What the driver knows of one actor, and its direct calls of it."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable

from flowrl.dataflow.actors.executor import ActorRef, Call
from flowrl.dataflow.failure import Failure
from flowrl.dataflow.resource import Payload
from flowrl.errors import ActorLostError, FlowrlError

START_TIMEOUT_S = 600.0
"""How long an actor may take to load its libraries and build its object."""

CLOSE_TIMEOUT_S = 5.0
"""How long a group's actors get to finish their requests and close, before they are killed."""


@dataclasses.dataclass(slots=True)
class Sent:
    """What an actor has been sent along one route, on which messages keep their order.

    Attributes:
        published_version: It has every value that was published up to this version.
        handles_versions: For each stream whose program it has, the version of the handles in it.
    """

    published_version: int = 0
    handles_versions: dict[int, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(slots=True)
class Member:
    """One incarnation of one actor.

    Attributes:
        restart: How often the actor had been replaced before this incarnation.
        built: The call that makes its object.
        fruitless: How many incarnations in a row, this one included, are replacements that have not answered.
    """

    index: int
    restart: int
    label: str
    ref: ActorRef
    built: Call
    fruitless: int
    start_limit_s: float
    active_at: float = dataclasses.field(default_factory=time.monotonic)
    sent: Sent = dataclasses.field(default_factory=Sent)

    def touch(self) -> None:
        self.active_at = time.monotonic()

    def overdue(self, submitted_at: float, timeout_s: float | None) -> bool:
        """Whether it has been silent for too long. Time spent starting has a limit of its own."""
        limit_s = timeout_s if self.built.done() else self.start_limit_s
        return limit_s is not None and time.monotonic() - max(submitted_at, self.active_at) > limit_s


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


def tell_all(members: Iterable[Member], method: str, *args: object) -> None:
    """Calls a host's method on those that have started, and waits a little for them. Losses are ignored."""
    calls = [member.ref.call(method, *args) for member in members if member.built.done()]
    deadline = time.monotonic() + CLOSE_TIMEOUT_S
    for call in calls:
        with contextlib.suppress(FlowrlError, TimeoutError):
            call.result(max(0.0, deadline - time.monotonic()))
