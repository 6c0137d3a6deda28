"""The actor's side: it holds the user's object, and runs the stages that come before a gather."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.actors.publications import Updates
from flowrl.dataflow.context import Context, derive_seed
from flowrl.dataflow.failure import Failure
from flowrl.dataflow.plan.step import Stages, Step
from flowrl.dataflow.runner.pipeline import NOTHING, Pipeline, StageFailedError, yielded
from flowrl.dataflow.telemetry import Entry, TelemetryBuffer
from flowrl.dataflow.timing import Span, Totals


@dataclasses.dataclass(frozen=True, kw_only=True)
class Program:
    """A parallel source and its stages, with handles in place of resources. Sent once to each actor."""

    stages: Stages
    prefix: str
    handles: Mapping[str, Any]
    uses: Mapping[str, tuple[str, ...]]
    seed: int
    trace: bool


Request: TypeAlias = tuple[int, Shared | None, Shared | None, Updates]
"""The arguments of `ActorHost.serve`."""

Incarnation: TypeAlias = tuple[int, int]
"""An actor's index, and how often it had been replaced."""

Outcome: TypeAlias = "Reply | Failure | Exception"
"""What became of a request: the host's answer, or the reason why there was none."""


class Reply(NamedTuple):
    """One request's items, with the telemetry and timings that go beside them.

    Attributes:
        worker_outcomes: From an aggregator, what became of its workers' requests, without their items.
    """

    items: list[Any]
    telemetry: list[Entry]
    totals: list[Totals]
    spans: list[Span]
    ended: bool
    worker_outcomes: dict[Incarnation, Outcome] | None = None


class ActorHost:
    """Lives on each actor. Its methods return a `Failure` instead of raising."""

    def __init__(self, label: str, index: int, factory: Shared, restart: int) -> None:
        self.label = label
        self.index = index
        self.restart = restart
        self._factory: Shared | None = factory
        self._target: Any = None
        self._broken: Failure | None = None
        self.published: dict[str, Any] = {}
        self._versions: dict[str, int] = {}
        self._shards: dict[int, _Shard] = {}

    def build(self) -> Failure | None:
        """Makes the object that this actor is for, unless that has been done."""
        factory, self._factory = self._factory, None
        if factory is not None:
            try:
                self._target = factory.get()(self.index, self.restart)
            except Exception as error:
                self._broken = Failure.of(error, "start-up", self.label)
        return self._broken

    def invoke(self, method: str, args: tuple[Any, ...], updates: Updates) -> Any:
        """Calls one of the object's methods."""
        try:
            return self._prepare(updates) or getattr(self._target, method)(*args)
        except Exception as error:
            return self._failure(error, f"{method}()")

    def serve(self, key: int, program: Shared | None, handles: Shared | None, updates: Updates) -> Reply | Failure:
        """Answers one request of the parallel stream that `key` stands for."""
        try:
            if (broken := self._prepare(updates)) is not None:
                return broken
            if program is not None and key in self._shards:  # By way of a new aggregator. The stages go on.
                self._shards[key].refresh(program.get().handles)
            elif program is not None:
                self._shards[key] = _Shard(self, self._target, program.get())
            if handles is not None:
                self._shards[key].refresh(handles.get())
            return self._shards[key].answer(self._target)
        except Exception as error:
            return self._failure(error, "a request")

    def serve_round(self, round_: Any, *request: Any) -> Reply | Failure:
        """The same on an aggregator, whose source makes this round of requests to workers."""
        if (broken := self.build()) is not None:
            return broken
        self._target.begin(round_)
        reply = self.serve(*request)
        return reply._replace(worker_outcomes=self._target.outcomes) if isinstance(reply, Reply) else reply

    def forget(self, key: int) -> None:
        """Drops the stages of a run that has closed."""
        self._shards.pop(key, None)

    def close(self) -> None:
        """Calls the object's `close()`, if it has one. An error there must not hide why the run ended."""
        target, self._target = self._target, None
        self._shards.clear()
        try:
            if hasattr(target, "close"):
                target.close()
        except Exception as error:
            logging.getLogger("flowrl").warning("closing %s failed: %r", self.label, error)

    def _prepare(self, updates: Updates) -> Failure | None:
        if self._factory is not None:  # Another actor's call can overtake the driver's order to build.
            self.build()
        if self._broken is None:
            for name, (version, shared) in updates.items():
                if version > self._versions.get(name, 0):  # A direct call can overtake an aggregator's.
                    self._versions[name] = version
                    self.published[name] = value = shared.get()
                    if hasattr(self._target, "receive"):
                        self._target.receive(name, value)
        return self._broken

    def _failure(self, error: Exception, doing: str) -> Failure:
        return error.failure if isinstance(error, StageFailedError) else Failure.of(error, doing, self.label)


class _Shard:
    """One parallel stream's stages on one actor."""

    def __init__(self, host: ActorHost, target: Any, program: Program) -> None:
        self._handles = program.handles
        self._telemetry = TelemetryBuffer()

        def make_context(name: str, step: Step) -> Context:
            return Context(
                name,
                seed=derive_seed(program.seed, name, host.index, host.restart),
                telemetry=self._telemetry,
                resources={used: program.handles[used] for used in program.uses[name]},
                shard=host.index,
                actor=target,
                published=host.published,
            )

        self._pipeline = pipeline = Pipeline(make_context, actor=host.label, shared=program.handles.values())
        pipeline.spans = [] if program.trace else None
        name = program.prefix + program.stages[0].name
        self._source = pipeline.set_up(name, program.stages[0].step)
        self._entry = pipeline.add_junction(name)
        pipeline.add_operators(program.stages[1:], program.prefix, [self._entry])
        pipeline.begin()
        self._early = self._drain()  # What the operators that were finished from the start have flushed.
        self._ended = False

    def refresh(self, handles: Mapping[str, Any]) -> None:
        """Updates handles in place, since the operators hold them."""
        for name, handle in handles.items():
            vars(self._handles[name]).update(vars(handle))

    def answer(self, target: Any) -> Reply:
        pipeline, entry = self._pipeline, self._entry
        items, self._early = self._early, []
        if not self._ended and not entry.cancelled:
            entry.stats.count_input()
            pipeline.push(entry, self._produce(target))
            items += self._drain()
            if self._source.finished:
                pipeline.push(entry, (), then_end=True)
                items += self._drain()
        self._ended = self._source.finished or entry.cancelled
        spans: list[Span] = []
        if pipeline.spans is not None:
            to_wall_clock = time.time() - time.perf_counter()
            spans = [(name, started + to_wall_clock, took) for name, started, took in pipeline.spans]
            pipeline.spans.clear()
        totals = [node.totals() for node in pipeline.nodes]
        return Reply(items, self._telemetry.take(), totals, spans, self._ended)

    def _produce(self, target: Any) -> Iterator[Any]:
        if not self._source.finished:
            yield from yielded(self._source.produce(target), "produce")

    def _drain(self) -> list[Any]:
        items, pump = [], self._pipeline.pump
        while (item := pump()) is not NOTHING:
            items.append(item)
        return items


Host = ActorHost
