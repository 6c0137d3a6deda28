"""Turns a plan's description into running loops, nodes and sources."""

from __future__ import annotations

import random
from collections.abc import Iterable

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.dataflow.context import Context, derive_seed
from flowrl.dataflow.plan.aggregate import Aggregate
from flowrl.dataflow.plan.bases import Source
from flowrl.dataflow.plan.gathers import Gather, Prefetch, SyncGather
from flowrl.dataflow.plan.merge import Merge
from flowrl.dataflow.plan.schedules import Schedule
from flowrl.dataflow.plan.step import Site, Stage, Stages, Step, as_written, locate
from flowrl.dataflow.plan.wiring import prefetch_threads
from flowrl.dataflow.resource import Resource
from flowrl.dataflow.runner.actor_stages import ActorStages
from flowrl.dataflow.runner.aggregated_gather import AggregatorSource, RunningAggregatedGather
from flowrl.dataflow.runner.gathers import RunningAsyncGather, RunningGather, RunningSyncGather
from flowrl.dataflow.runner.loop import Dispatcher, Loop
from flowrl.dataflow.runner.pipeline import Node, Pipeline, fresh_copy
from flowrl.dataflow.runner.prefetch import RunningPrefetch
from flowrl.dataflow.runner.sources import Attachment, RunningIterable, RunningSource
from flowrl.dataflow.telemetry import Telemetry
from flowrl.dataflow.timing import Trace


class Assembly:
    """The running parts of one run. The resources must have been started."""

    def __init__(
        self,
        resources: Iterable[Resource],
        telemetry: Telemetry,
        seed: int,
        executor: Executor | None,
        trace: Trace | None,
    ) -> None:
        self.dispatcher = Dispatcher()
        self.schedules: dict[str, Schedule] = {}
        self._telemetry = telemetry
        self._seed = seed
        self._trace = trace
        self._executor = executor
        executors = [group.executor for group in resources if isinstance(group, ActorGroup)]
        self._order = next(e for e in (executor, *executors, InlineExecutor()) if isinstance(e, InlineExecutor))
        self.main = self._new_loop("driver")

    @property
    def sources(self) -> list[RunningSource]:
        return [source for loop in self.dispatcher.loops for source in loop.sources]

    @property
    def nodes(self) -> dict[str, Node]:
        """The driver's stages, by name."""
        return {node.name: node for loop in self.dispatcher.loops for node in loop.pipeline.nodes}

    def add(self, stages: Stages) -> None:
        """Sets up the driver's stages, each on its thread's loop, and packs the others for their actors."""
        sites = [site for site in locate(stages) if site.actors is None]
        threads = prefetch_threads(sites, self._executor)
        loops: dict[Site | None, Loop] = {None: self.main}  # By the Prefetch whose thread it is.
        for site in as_written(sites):
            if isinstance(site.step, Merge):
                self.schedules[site.name] = fresh_copy(site.step.schedule)
        loops.update(
            (prefetch, self._new_loop(prefetch.name)) for prefetch in reversed(sites) if prefetch in threads.values()
        )
        nodes: dict[Site, Node] = {}
        for site in sites:
            step, loop = site.step, loops[threads.get(site)]
            inputs = () if isinstance(step, Gather) or site in loops else site.inputs  # Else they arrive as events.
            node = nodes[site] = loop.pipeline.add(site, [nodes[earlier] for earlier in inputs])
            if isinstance(step, Merge):
                self._set_up_schedule(site)
            elif isinstance(step, Prefetch) and site in loops:
                attachment = Attachment(node, loop.pipeline, loop.events, gates=())
                loop.sources.append(RunningPrefetch(step, attachment, loops[site], self.dispatcher))
            elif isinstance(step, Source | Gather):
                gates = [(self.schedules[b.owner.name], b.name) for b in site.branch.outwards() if b.owner is not None]
                attachment = Attachment(node, loop.pipeline, loop.events, gates[::-1])
                source = (
                    RunningIterable(step, attachment)
                    if isinstance(step, Source)
                    else self._gather(step, site, attachment)
                )
                loop.sources.append(source)
                self.dispatcher.sources.append(source)

    def _gather(self, step: Gather, site: Site, attachment: Attachment) -> RunningGather:
        def pack(part: Stages) -> ActorStages:
            return ActorStages(part, site.branch.prefix, self._seed, trace=self._trace is not None)

        stages, common = site.branch.stages[: site.index], (attachment, self._telemetry, self._trace)
        for earlier in site.branch.sites[: site.index]:
            if isinstance(earlier.step, Aggregate) and earlier.actors is not None:
                cut = earlier.index
                source = Stage(stages[cut].name, AggregatorSource(earlier.actors))
                return RunningAggregatedGather(step, pack(stages[:cut]), pack((source, *stages[cut + 1 :])), *common)
        return (RunningSyncGather if isinstance(step, SyncGather) else RunningAsyncGather)(step, pack(stages), *common)

    def _set_up_schedule(self, merge: Site) -> None:
        schedule, described = self.schedules[merge.name], {branch.name: branch.stages for branch in merge.branches}
        sources = {
            name: [one for one in self.dispatcher.sources if (schedule, name) in one.gates] for name in described
        }
        schedule.setup(described, sources)

    def _new_loop(self, name: str) -> Loop:
        rng = random.Random(derive_seed(self._seed, "arrival order"))
        return Loop(name, Pipeline(self._make_context), self.dispatcher, self._order, rng, self._trace)

    def _make_context(self, name: str, step: Step) -> Context:
        resources = {resource.name: resource for resource in step.uses()}
        return Context(name, seed=derive_seed(self._seed, name), telemetry=self._telemetry, resources=resources)
