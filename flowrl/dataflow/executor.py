"""What the dataflow needs from whatever runs its actors."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any


class Call(abc.ABC):
    """One call of an actor's method."""

    @abc.abstractmethod
    def done(self) -> bool:
        """Whether `result()` would return or raise at once."""

    @abc.abstractmethod
    def result(self, timeout_s: float | None = None) -> Any:
        """Waits for the value. Raises `ActorLostError` if the actor is gone, and `TimeoutError`."""

    @abc.abstractmethod
    def on_done(self, callback: Callable[[], None]) -> None:
        """Calls `callback`, on any thread, once the call is done."""


class ActorRef(abc.ABC):
    """A running `Host`. It serves each caller's calls one at a time, in order."""

    @abc.abstractmethod
    def call(self, method: str, *args: Any) -> Call:
        """Starts a call of one of the host's methods."""

    @abc.abstractmethod
    def kill(self) -> None:
        """Ends the actor at once. Its unfinished calls raise `ActorLostError`."""


class Shared(abc.ABC):
    """An immutable value, packed once to be sent to many actors."""

    @abc.abstractmethod
    def get(self) -> Any:
        """Unpacks it, on the actor."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorSpec:
    """What a group asks of an executor for one of its actors."""

    group: str
    index: int
    count: int
    cpus: float
    env_vars: Mapping[str, str]

    @property
    def label(self) -> str:
        return f"{self.group}[{self.index}]"


class Executor(abc.ABC):
    """Starts actors. Each `open()` needs a `close()`; a `with` block keeps it open across runs."""

    inline: bool = False
    """Whether actors live in this process, and do their work only when the runner asks."""

    @abc.abstractmethod
    def spawn(self, spec: ActorSpec) -> ActorRef:
        """Starts an empty `Host`, without waiting for it."""

    @abc.abstractmethod
    def share(self, value: Any) -> Shared:
        """Packs a value that will never change."""

    def open(self) -> None:  # noqa: B027
        """Gets ready to spawn."""

    def close(self) -> None:  # noqa: B027
        """Undoes one `open()`."""

    def __enter__(self) -> Executor:
        self.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
