"""A parallel stream's stages, running on one actor."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from flowrl.dataflow.actors.host import ActorHost
from flowrl.dataflow.actors.messages import Reply
from flowrl.dataflow.context import Context, Item, derive_seed
from flowrl.dataflow.plan.bases import BaseParallelSource
from flowrl.dataflow.plan.step import Packer, Stages, Step
from flowrl.dataflow.resource import Payload
from flowrl.dataflow.runner.pipeline import NOTHING, Pipeline, yielded
from flowrl.dataflow.telemetry import TelemetryBuffer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardProgram:
    """A parallel source and its stages, with handles in place of resources. Sent once to each actor."""

    stages: Stages
    prefix: str
    handles: Mapping[str, Payload]
    uses: Mapping[str, tuple[str, ...]]
    seed: int
    trace: bool
    packer: Packer | None = None

    def start(self, host: ActorHost) -> RunningShard:
        return RunningShard(self, host)


class RunningShard:
    """One parallel stream's stages on one actor."""

    def __init__(self, program: ShardProgram, host: ActorHost) -> None:
        self._target = host.target
        self._handles = program.handles
        self._packer = program.packer
        self._telemetry: TelemetryBuffer = []

        def make_context(name: str, step: Step) -> Context:
            return Context(
                name,
                seed=derive_seed(program.seed, name, host.index, host.restart),
                telemetry=self._telemetry,
                resources={used: program.handles[used] for used in program.uses[name]},
                shard=host.index,
                actor=host.target,
                published=host.published,
            )

        self._pipeline = pipeline = Pipeline(make_context, actor=host.label, shared=program.handles.values())
        pipeline.spans = [] if program.trace else None
        name, source = program.prefix + program.stages[0].name, program.stages[0].step
        assert isinstance(source, BaseParallelSource)
        self._source = pipeline.set_up(name, source)
        self._entry = pipeline.add_junction(name)
        pipeline.add_operators(program.stages[1:], program.prefix, [self._entry])
        pipeline.begin()
        self._early = self._drain()  # What the operators that were finished from the start have flushed.
        self._ended = False

    def refresh(self, handles: Mapping[str, Payload]) -> None:
        """Updates handles in place, since the operators hold them."""
        for name, handle in handles.items():
            self._handles[name].__dict__.update(vars(handle))

    def answer(self) -> Reply:
        pipeline, entry = self._pipeline, self._entry
        items, self._early = self._early, []
        if not self._ended and not entry.cancelled:
            entry.stats.count_input()
            pipeline.push(entry, self._produce())
            items += self._drain()
            if self._source.finished:
                pipeline.push(entry, (), then_end=True)
                items += self._drain()
        self._ended = self._source.finished or entry.cancelled
        if self._packer is not None:
            items = list(map(self._packer, items))
        spans = pipeline.take_spans() if pipeline.spans else []
        telemetry = self._telemetry.copy()
        self._telemetry.clear()
        return Reply(items, telemetry, [node.totals() for node in pipeline.nodes], spans, self._ended)

    def _produce(self) -> Iterator[Item]:
        if not self._source.finished:
            yield from yielded(self._source.produce(self._target), "produce")

    def _drain(self) -> list[Item]:
        items, pump = [], self._pipeline.pump
        while (item := pump()) is not NOTHING:
            items.append(item)
        return items
