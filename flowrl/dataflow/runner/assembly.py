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
from flowrl.dataflow.plan.schedules import Merge, Schedule
from flowrl.dataflow.plan.step import Branch, Packer, Site, Stage, Stages, Step, locate
from flowrl.dataflow.plan.wiring import prefetch_threads
from flowrl.dataflow.resource import Resource
from flowrl.dataflow.runner.actor_stages import ActorStages
from flowrl.dataflow.runner.aggregated_gather import AggregatorSource, RunningAggregatedGather
from flowrl.dataflow.runner.gathers import RunningAsyncGather, RunningSyncGather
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
        executors = [executor, *(group.executor for group in resources if isinstance(group, ActorGroup))]
        order = next((each for each in executors if isinstance(each, InlineExecutor)), InlineExecutor())
        self.dispatcher = Dispatcher(order, trace)
        self.schedules: dict[str, Schedule] = {}
        self._telemetry = telemetry
        self._seed = seed
        self._executor = executor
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
        # Those downstream come first, so that closing stops each thread before the one that it takes items from.
        loops = {site: self._new_loop(site.name) for site in reversed(sites) if site in threads.values()}
        self.schedules = {site.name: fresh_copy(site.step.schedule) for site in sites if isinstance(site.step, Merge)}
        nodes: dict[Site, Node] = {}
        for site in sites:
            step, loop = site.step, loops[threads[site]] if site in threads else self.main
            inputs = () if isinstance(step, Gather) or site in loops else site.inputs  # Those come as events.
            node = nodes[site] = loop.pipeline.add(site, [nodes[earlier] for earlier in inputs])
            if isinstance(step, Merge):
                self._set_up_schedule(site)
            elif isinstance(step, Prefetch) and site in loops:
                loop.sources.append(RunningPrefetch(step, self._attach(node, loop, ()), loops[site], self.dispatcher))
            elif isinstance(step, Source | Gather):
                loop.sources.append(self._source(step, site, self._attach(node, loop, site.branch.outwards())))
                self.dispatcher.sources.append(loop.sources[-1])

    def _attach(self, node: Node, loop: Loop, branches: Iterable[Branch]) -> Attachment:
        gates = [(self.schedules[branch.owner.name], branch.name) for branch in branches if branch.owner is not None]
        return Attachment(node, loop.pipeline, loop.events, gates[::-1], self._telemetry, self.dispatcher.trace)

    def _source(self, step: Source | Gather, site: Site, attachment: Attachment) -> RunningSource:
        def pack(part: Stages, packer: Packer | None = None) -> ActorStages:
            return ActorStages(part, site.branch.prefix, self._seed, trace=attachment.trace is not None, packer=packer)

        if isinstance(step, Source):
            return RunningIterable(step, attachment)
        stages = site.branch.stages[: site.index]
        for cut, earlier in enumerate(site.branch.sites[: site.index]):
            if isinstance(earlier.step, Aggregate) and earlier.actors is not None:
                on_aggregators = Stage(stages[cut].name, AggregatorSource(earlier.actors)), *stages[cut + 1 :]
                packed = pack(stages[:cut]), pack(on_aggregators, site.packer())
                return RunningAggregatedGather(step, *packed, attachment)
        kind = RunningSyncGather if isinstance(step, SyncGather) else RunningAsyncGather
        return kind(step, pack(stages, site.packer()), attachment)

    def _set_up_schedule(self, merge: Site) -> None:
        schedule, running = self.schedules[merge.name], self.dispatcher.sources
        described = {branch.name: branch.stages for branch in merge.branches}
        schedule.setup(described, {key: [one for one in running if (schedule, key) in one.gates] for key in described})

    def _new_loop(self, name: str) -> Loop:
        rng = random.Random(derive_seed(self._seed, "arrival order"))
        return Loop(name, Pipeline(self._make_context), self.dispatcher, rng)

    def _make_context(self, name: str, step: Step) -> Context:
        resources = {resource.name: resource for resource in step.uses()}
        return Context(name, seed=derive_seed(self._seed, name), telemetry=self._telemetry, resources=resources)
