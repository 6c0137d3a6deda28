"""What the dataflow needs from whatever runs its actors."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from flowrl.dataflow.actors.placement import Placement, needs_of
from flowrl.dataflow.resource import Payload
from flowrl.errors import FlowrlError
from flowrl.visibility import internal, internal_attributes


class TransferError(FlowrlError):
    """A call's arguments or its reply could not be pickled or unpickled."""


class Call(abc.ABC):
    """One call of an actor's method."""

    @abc.abstractmethod
    def done(self) -> bool:
        """Whether `result()` would return or raise at once."""

    @abc.abstractmethod
    def wait(self, timeout_s: float | None = None) -> None:
        """Blocks until it is done, or raises `TimeoutError`."""

    @abc.abstractmethod
    def result(self, timeout_s: float | None = None) -> Payload:
        """Waits for the value.

        Raises:
            ActorLostError: The actor is gone.
            PlacementError: No room was found for it.
            TransferError: A value could not be sent.
            TimeoutError: It has not answered yet.
        """

    @abc.abstractmethod
    def on_done(self, callback: Callable[[], None]) -> None:
        """Calls `callback`, on any thread, once the call is done."""


class ActorRef(abc.ABC):
    """A running `ActorHost`. It serves each caller's calls one at a time, in order."""

    @abc.abstractmethod
    def call(self, method: str, *args: object) -> Call:
        """Starts a call of one of the host's methods."""

    @abc.abstractmethod
    def kill(self) -> None:
        """Ends the actor at once. Its unfinished calls raise `ActorLostError`."""

    def starting(self) -> bool:
        """Whether it still waits for room, or is being built. Raises `PlacementError` if it found no room.

        A copy on another actor says what was true when the copy was made.
        """
        return False


class Shared(abc.ABC):
    """An immutable value, packed once to be sent to many actors."""

    @abc.abstractmethod
    def get(self) -> Payload:
        """Unpacks it, on the actor."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorSpec:
    """What a group asks of an executor for one of its actors.

    Attributes:
        cpus: The cores to reserve, where `placement` does not say.
        companions: An actor of each group that wants to be beside this one, to choose a node that holds all.
        notes: Shared by a group's actors from its start to its close, for the executor's own use.
    """

    group: str
    index: int
    count: int
    cpus: float
    env_vars: Mapping[str, str]
    placement: Placement = dataclasses.field(default_factory=Placement)
    companions: tuple[ActorSpec, ...] = ()
    notes: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @property
    def needs(self) -> dict[str, float]:
        return needs_of(self.placement, self.cpus)

    @property
    def label(self) -> str:
        return f"{self.group}[{self.index}]"


@internal_attributes("inline")
class Executor(abc.ABC):
    """Starts actors. Each `open()` needs a `close()`; a `with` block keeps it open across runs."""

    inline: bool = False
    """Whether actors live in this process, and do their work only when the runner asks."""

    @abc.abstractmethod
    @internal
    def spawn(self, spec: ActorSpec, factory: Shared, restart: int) -> ActorRef:
        """Starts an `ActorHost`, without waiting for it. Raises `PlacementError` if it can never fit."""

    @abc.abstractmethod
    @internal
    def share(self, value: object) -> Shared:
        """Packs a value that will never change."""

    @abc.abstractmethod
    @internal
    def stash(self, value: object) -> Shared:
        """The same, out of this process's memory. Passing the result on costs little; only `get()` moves the value."""

    def open(self) -> None:  # noqa: B027
        """Gets ready to spawn."""

    def close(self) -> None:  # noqa: B027
        """Undoes one `open()`."""

    def __enter__(self) -> Executor:
        self.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
