"""The actor's side: it holds the user's object, and runs the stages that come before a gather."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Protocol

from flowrl.dataflow.actors.aggregator import Aggregator
from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.actors.messages import Reply, Request, Round, Updates
from flowrl.dataflow.context import ActorObject
from flowrl.dataflow.failure import Failure, StageFailedError
from flowrl.dataflow.resource import Payload


class Program(Protocol):
    """What the driver sends for each parallel stream, once to each actor."""

    @property
    def handles(self) -> Mapping[str, Payload]:
        """What stands for each of the stages' resources, by name."""

    def start(self, host: ActorHost) -> Shard:
        """Sets the stages up on this actor."""


class Shard(Protocol):
    """A program that has been started on one actor."""

    def answer(self) -> Reply:
        """Runs the stages for one request."""

    def refresh(self, handles: Mapping[str, Payload]) -> None:
        """Takes newer handles."""


class ActorHost:
    """Lives on each actor. Its methods return a `Failure` instead of raising."""

    def __init__(self, label: str, index: int, factory: Shared, restart: int) -> None:
        self.label = label
        self.index = index
        self.restart = restart
        self._factory: Shared | None = factory
        self.target: ActorObject = None
        self._broken: Failure | None = None
        self.published: dict[str, Payload] = {}
        self._versions: dict[str, int] = {}
        self._shards: dict[int, Shard] = {}

    def build(self) -> Failure | None:
        """Makes the object that this actor is for, unless that has been done."""
        factory, self._factory = self._factory, None
        if factory is not None:
            try:
                self.target = factory.get()(self.index, self.restart)
            except Exception as error:
                self._broken = Failure.of(error, "start-up", self.label)
        return self._broken

    def invoke(self, method: str, args: tuple[object, ...], updates: Updates) -> Payload:
        """Calls one of the object's methods."""
        try:
            return self._prepare(updates) or getattr(self.target, method)(*args)
        except Exception as error:
            return self._failure(error, f"{method}()")

    def serve(self, key: int, program: Shared | None, handles: Shared | None, updates: Updates) -> Reply | Failure:
        """Answers one request of the parallel stream that `key` stands for."""
        try:
            if (broken := self._prepare(updates)) is not None:
                return broken
            if program is not None:
                self._load(key, program.get())
            if handles is not None:
                self._shards[key].refresh(handles.get())
            return self._shards[key].answer()
        except Exception as error:
            return self._failure(error, "a request")

    def serve_round(self, round_: Round, request: Request) -> Reply | Failure:
        """The same on an aggregator, whose source makes this round of requests to workers."""
        if (broken := self.build()) is not None:
            return broken
        aggregator: Aggregator = self.target
        aggregator.begin(round_)
        reply = self.serve(*request)
        return reply._replace(worker_outcomes=aggregator.outcomes) if isinstance(reply, Reply) else reply

    def forget(self, key: int) -> None:
        """Drops the stages of a run that has closed."""
        self._shards.pop(key, None)

    def close(self) -> None:
        """Calls the object's `close()`, if it has one. An error there must not hide why the run ended."""
        target, self.target = self.target, None
        self._shards.clear()
        try:
            if hasattr(target, "close"):
                target.close()
        except Exception as error:
            logging.getLogger("flowrl").warning("closing %s failed: %r", self.label, error)

    def _load(self, key: int, program: Program) -> None:
        if key in self._shards:  # It came again by way of a new aggregator. The stages go on.
            self._shards[key].refresh(program.handles)
        else:
            self._shards[key] = program.start(self)

    def _prepare(self, updates: Updates) -> Failure | None:
        if self._factory is not None:  # Another actor's call can overtake the driver's order to build.
            self.build()
        if self._broken is None:
            for name, (version, shared) in updates.items():
                if version > self._versions.get(name, 0):  # A direct call can overtake an aggregator's.
                    self._versions[name] = version
                    self.published[name] = value = shared.get()
                    if hasattr(self.target, "receive"):
                        self.target.receive(name, value)
        return self._broken

    def _failure(self, error: Exception, doing: str) -> Failure:
        return error.failure if isinstance(error, StageFailedError) else Failure.of(error, doing, self.label)


REMOTE_METHODS: dict[str, Callable[..., Payload]] = {
    name: method for name, method in vars(ActorHost).items() if not name.startswith("_")
}
"""What `ActorRef.call` can name."""
