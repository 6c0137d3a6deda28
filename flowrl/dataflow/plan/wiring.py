"""Finds the mistakes in a plan that can be seen without starting it."""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Iterable, Iterator, Sequence

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.plan.aggregate import Aggregate
from flowrl.dataflow.plan.bases import BaseOperator, BaseParallelSource, Source
from flowrl.dataflow.plan.gathers import Gather, Prefetch, SyncGather
from flowrl.dataflow.plan.schedules import Merge
from flowrl.dataflow.plan.step import Site, Stages, Step, as_written, locate, walk
from flowrl.dataflow.resource import Resource, with_dependencies
from flowrl.errors import WiringError


def plan_resources(stages: Stages) -> dict[str, Resource]:
    """Every resource that the stages use, by name, in the order in which they must start."""
    by_name: dict[str, Resource] = {}
    for resource in with_dependencies(used for _, step in walk(stages) for used in step.uses()):
        if not hasattr(resource, "name"):
            raise WiringError(f"{type(resource).__name__}.__init__ must call super().__init__(name)")
        if (other := by_name.setdefault(resource.name, resource)) is not resource:
            raise WiringError(
                f"two resources are named {resource.name!r} ({type(other).__name__} and "
                f"{type(resource).__name__}); use one object for both, or give one another name="
            )
    return by_name


def prefetch_threads(sites: Sequence[Site], executor: Executor | None) -> dict[Site, Site]:
    """For each stage that is upstream of a `Prefetch` with a thread, the nearest such `Prefetch`."""
    threads: dict[Site, Site] = {}
    for site in reversed(sites):  # A Prefetch comes before its upstream, so the nearest one has the last word.
        if isinstance(site.step, Prefetch):
            upstream = site.upstream()
            executors = [
                executor,
                *(other.actors.executor_under(executor) for other in upstream if other.actors is not None),
            ]
            if not any(each and each.inline for each in executors):
                threads.update(dict.fromkeys(upstream, site))
    return threads


def check_wiring(stages: Stages, *, whole_plan: bool = True, executor: Executor | None = None) -> None:
    """Raises `WiringError` for the first mistake. `executor` is the run's choice for all actors."""
    sites = locate(stages, whole_plan=whole_plan)
    for site in as_written(sites):
        _check_order(site)
    resources = plan_resources(stages)
    for resource in resources.values():
        if isinstance(resource, ActorGroup) and not resource.running:
            resource.prefer_executor(executor)  # Some stages check which actors can reach which.
    for site in sites:
        if site.actors is not None:
            _check_on_actors(site)
        if whole_plan:
            _check_declared(site, resources.values())
        if isinstance(site.step, Prefetch):
            _check_prefetch(site, sites)
    for site in sites:
        site.step.check(site)


def _check_order(site: Site) -> None:
    step, branch = site.step, site.branch
    if branch.owner is not None and not isinstance(branch.owner.step, Merge):
        if not isinstance(step, BaseOperator):
            raise site.error("a Fork's branches hold only operators; move it out of the Fork")
        return
    if isinstance(step, Source | BaseParallelSource | Merge) != (site.index == 0):
        raise site.error(
            "a stream begins with its one source; join several with Concurrently(...)"
            if site.index
            else "nothing feeds it; a stream must begin with a source"
        )
    from_actors = any(earlier.actors is not None for earlier in site.inputs)
    if isinstance(step, Gather) and not from_actors:
        raise site.error("its input is already on the driver; remove this gather")
    if isinstance(step, Prefetch) and from_actors:
        raise site.error("it runs on the driver only; move it after the gather")
    if isinstance(step, Aggregate):
        if not from_actors:
            raise site.error("its input is already on the driver; move it before the gather")
        _check_after_aggregate(site)
    if site is branch.sites[-1] and site.actors is not None:
        raise branch.sites[0].error("no gather brings its items to the driver; add | SyncGather() or | AsyncGather()")


def _check_after_aggregate(site: Site) -> None:
    later = site.branch.stages[site.index + 1 :]
    step = next((stage.step for stage in later if isinstance(stage.step, Aggregate | Gather)), None)
    if isinstance(step, Aggregate):
        raise site.error("a stream can have only one Aggregate; remove the other, and raise this one's count")
    if isinstance(step, SyncGather):
        raise site.error(
            "an aggregator goes on without a worker that is lost, so the rounds of a SyncGather would not "
            "stay whole; use AsyncGather, or remove this stage"
        )


def _check_on_actors(site: Site) -> None:
    if isinstance(site.step, BaseOperator) and site.step.driver_only:
        raise site.error(f"it runs on the driver only, not on {site.actors!r}; move it after the gather")
    for resource in site.step.uses():
        if type(resource).handle is Resource.handle:
            raise site.error(
                f"it runs on {site.actors!r}, but the resource {resource.name!r} lives on the driver; "
                f"move the stage after the gather, or give {type(resource).__name__} a handle() method"
            )


def _check_declared(site: Site, started: Iterable[Resource]) -> None:
    # A function on the driver may reach for any resource that something starts. On an actor it would
    # get a copy of the state.
    known = {id(resource) for resource in started} if site.actors is None else set()
    for resource in _hidden_resources(site.step):
        if id(resource) not in known and (site.actors is not None or not resource.running):
            raise site.error(
                f"it uses the resource {resource.name!r} without declaring it; "
                "write an Operator that holds the resource in an attribute"
            )


def _hidden_resources(step: Step) -> Iterator[Resource]:
    """The resources that a step reaches through the functions it holds, or from its own methods."""
    if isinstance(step, Source):
        return
    functions = [value for value in vars(step).values() if callable(value)]
    functions += [getattr(type(step), name, None) for name in ("setup", "process", "flush", "produce")]
    for function in functions:
        reached: list[object] = [getattr(function, "__self__", None)]
        if isinstance(function, functools.partial):
            reached += [getattr(function.func, "__self__", None), *function.args, *function.keywords.values()]
        elif isinstance(function, types.FunctionType):
            reached += [function.__globals__.get(name) for name in _global_names(function.__code__)]
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # A variable that it closes over may have no value yet.
                    reached.append(cell.cell_contents)
        yield from (value for value in reached if isinstance(value, Resource))


def _global_names(code: types.CodeType) -> Iterator[str]:
    # Not inspect.getclosurevars, which takes `self.learner` for a use of a global named `learner`.
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def _check_prefetch(site: Site, sites: Sequence[Site]) -> None:
    upstream = site.upstream()
    for earlier in upstream:
        if isinstance(earlier.step, SyncGather):
            raise site.error(
                f"it would request the next round of {earlier.name} before this one is trained on; "
                "remove it, or use AsyncGather"
            )
    unsafe = {
        resource.name: earlier.name
        for earlier in upstream
        for resource in earlier.step.uses()
        if earlier.actors is None and not resource.thread_safe
    }
    for other in sites:
        if other not in upstream and other.actors is None:
            for resource in other.step.uses():
                if resource.name in unsafe:
                    raise site.error(
                        f"{unsafe[resource.name]} and {other.name} would use {resource.name!r} from two "
                        "threads; move the Prefetch so that both are on one side of it"
                    )
