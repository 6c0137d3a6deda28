"""What the driver knows of one actor."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterable

from flowrl.dataflow.actors.executor import ActorRef, Call
from flowrl.errors import FlowrlError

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


def tell_all(members: Iterable[Member], method: str, *args: object) -> None:
    """Calls a host's method on those that have started, and waits a little for them. Losses are ignored."""
    calls = [member.ref.call(method, *args) for member in members if member.built.done()]
    deadline = time.monotonic() + CLOSE_TIMEOUT_S
    for call in calls:
        with contextlib.suppress(FlowrlError, TimeoutError):
            call.result(max(0.0, deadline - time.monotonic()))
