"""Turns a plan's description into running loops, nodes and sources."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping

from flowrl.dataflow.actors.aggregator import AggregatorSource
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.dataflow.context import Context, derive_seed
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.aggregate import Aggregate
from flowrl.dataflow.plan.gathers import Gather, Prefetch, SyncGather
from flowrl.dataflow.plan.merge import Merge
from flowrl.dataflow.plan.schedules import Schedule
from flowrl.dataflow.plan.step import Stage, Stages, Step, walk
from flowrl.dataflow.resource import Resource
from flowrl.dataflow.runner.actor_stages import ActorStages
from flowrl.dataflow.runner.aggregated_gather import RunningAggregatedGather
from flowrl.dataflow.runner.gathers import RunningAsyncGather, RunningSyncGather
from flowrl.dataflow.runner.loop import Dispatcher, Loop
from flowrl.dataflow.runner.pipeline import Node, Pipeline, fresh_copy
from flowrl.dataflow.runner.prefetch import RunningPrefetch
from flowrl.dataflow.runner.sources import Gates, RunningIterable, RunningSource
from flowrl.dataflow.sources import ParallelSource, Source
from flowrl.dataflow.telemetry import Telemetry
from flowrl.dataflow.timing import Span


class Assembly:
    """The running parts of one run. The resources must have been started."""

    def __init__(
        self,
        resources: Mapping[str, Resource],
        telemetry: Telemetry,
        *,
        seed: int,
        inline: InlineExecutor | None,
        trace: Callable[[str, list[Span]], None] | None,
    ) -> None:
        self.dispatcher = Dispatcher()
        self.schedules: dict[str, Schedule] = {}
        self._telemetry = telemetry
        self._seed = seed
        self._trace = trace
        self._no_threads = inline is not None
        executors = [group.executor for group in resources.values() if isinstance(group, ActorGroup)]
        self._order = next(e for e in (inline, *executors, InlineExecutor()) if isinstance(e, InlineExecutor))
        self.main = self._new_loop("driver")

    @property
    def sources(self) -> list[RunningSource]:
        return [running for loop in self.dispatcher.loops for running in loop.sources]

    @property
    def nodes(self) -> dict[str, Node]:
        """The driver's stages, by name."""
        return {node.name: node for loop in self.dispatcher.loops for node in loop.pipeline.nodes}

    def add(self, stages: Stages, prefix: str, loop: Loop, gates: Gates) -> list[Node]:
        """Adds a stream to a loop, and returns the nodes that yield its items."""
        cut = max(index for index, stage in enumerate(stages) if not isinstance(stage.step, Operator))
        upstream, name, step = stages[:cut], prefix + stages[cut].name, stages[cut].step
        if isinstance(step, Merge):
            head = self._add_merge(step, name, prefix, loop, gates)
        elif isinstance(step, Prefetch):
            head = self._add_prefetch(step, name, upstream, prefix, loop, gates)
        else:
            head = loop.pipeline.add_junction(name)
            running: RunningSource
            if isinstance(step, Gather):
                running = self._running_gather(step, upstream, prefix, head, loop, gates)
            else:
                assert isinstance(step, Source)
                running = RunningIterable(step, head, loop.pipeline, loop.events, gates)
            loop.sources.append(running)
            self.dispatcher.sources.append(running)
        return loop.pipeline.add_operators(stages[cut + 1 :], prefix, [head])

    def _running_gather(
        self, step: Gather, stages: Stages, prefix: str, head: Node, loop: Loop, gates: Gates
    ) -> RunningSource:
        def ship(part: Stages) -> ActorStages:
            return ActorStages(part, prefix, self._seed, trace=self._trace is not None)

        place = head, loop.pipeline, loop.events, gates, self._telemetry, self._trace
        for cut, stage in enumerate(stages):
            if isinstance(stage.step, Aggregate):
                relayed = Stage(stage.name, AggregatorSource(stage.step._aggregators))
                return RunningAggregatedGather(ship(stages[:cut]), step, ship((relayed, *stages[cut + 1 :])), *place)
        return (RunningSyncGather if isinstance(step, SyncGather) else RunningAsyncGather)(step, ship(stages), *place)

    def _add_merge(self, merge: Merge, name: str, prefix: str, loop: Loop, gates: Gates) -> Node:
        schedule = self.schedules[name] = fresh_copy(merge.schedule)
        tails, sources = [], {}
        for branch, stages in merge._branches.items():
            first = len(self.dispatcher.sources)
            tails += self.add(stages, merge._prefix(prefix, name, branch), loop, (*gates, (schedule, branch)))
            sources[branch] = self.dispatcher.sources[first:]
        schedule.setup(merge._branches, sources)
        return loop.pipeline.add_junction(name, tails)

    def _add_prefetch(self, step: Prefetch, name: str, upstream: Stages, prefix: str, loop: Loop, gates: Gates) -> Node:
        sources = [source for _, source in walk(upstream) if isinstance(source, ParallelSource)]
        if self._no_threads or any(source.actors.executor.inline for source in sources):
            return loop.pipeline.add_junction(name, self.add(upstream, prefix, loop, gates))
        threaded = self._new_loop(name)
        self.add(upstream, prefix, threaded, gates)
        head = loop.pipeline.add_junction(name)
        loop.sources.append(RunningPrefetch(step, head, threaded, loop, self.dispatcher))
        return head

    def _new_loop(self, name: str) -> Loop:
        rng = random.Random(derive_seed(self._seed, "arrival order"))
        return Loop(name, Pipeline(self._make_context), self.dispatcher, self._order, rng, self._trace)

    def _make_context(self, name: str, step: Step) -> Context:
        resources = {resource.name: resource for resource in step.uses()}
        return Context(name, seed=derive_seed(self._seed, name), telemetry=self._telemetry, resources=resources)
