"""Runs a plan in this process under chosen or seeded arrival orders, and with lost workers."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.runner.run import Run
from flowrl.dataflow.stream import ParallelStream, Stream
from flowrl.errors import ConfigError, check_count, check_fraction
from flowrl.testing.arrivals import Arrivals
from flowrl.testing.fingerprint import Fingerprint, difference, fingerprint

T = TypeVar("T")

MAX_RESULTS = 100_000
"""A plan that yields more is taken to be endless."""

SHOWN_EVENTS = 30


def run_plan(plan: Stream[T], *, seed: int = 0, order: Iterable[int | str] = (), fault_rate: float = 0.0) -> list[T]:
    """Runs a plan to its end with every actor in this process, under a scripted or seeded order of replies.

    The same call always repeats exactly, and a debugger reaches every stage. `Prefetch` has no thread here, so races
    between threads are not tested. A real `ReplayBuffer` needs no fake, because it loads neither JAX nor Ray when it
    runs inline.

    >>> from flowrl import AsyncGather, Map, ParallelRollouts, Take
    >>> from flowrl.testing import FakeWorkers
    >>> plan = ParallelRollouts(FakeWorkers(num_workers=3), fragment_length=4) | AsyncGather()
    >>> run_plan(plan | Map(lambda batch: batch.origins[0].worker) | Take(4), order=[2, 2, 2, 0])
    [2, 2, 2, 0]

    Args:
        plan: A plan that ends. Add `Take(n)` to an endless one.
        seed: Decides the order of replies and the faults. Stages, envs and learners keep their own seeds.
        order: The actors that reply first, second and so on, after which `seed` decides. An entry names an actor, as in
            `"workers[1]"` or `"replay[0]"`, or is an index if the plan has only one group of actors. The entry `"kill
            workers[1]"` ends that actor.
        fault_rate: The probability, at each reply, that some actor dies, before or after doing a request's work, or
            hangs until a timeout replaces it. A group gets at most `max_restarts` faults in one run.

    Returns:
        The plan's results, in order.

    Raises:
        ConfigError: The plan has not ended after 100,000 results, its actors are already running, or it cannot have
            this order, as with one worker twice in a round of `SyncGather`.
    """
    return _run(plan, _arrivals(plan, seed, order, fault_rate))


def explore(
    plan: Stream[T], check: Callable[[list[T]], object] | None = None, *, runs: int = 50, fault_rate: float = 0.0
) -> None:
    """Runs a plan under many orders of replies, as `run_plan` does, and checks the results of each run.

    To compare the runs without a `check`, let each worker end by itself, with a `Take` before the gather. A `Take`
    after an `AsyncGather` would keep different items in different runs.

    >>> from flowrl import AsyncGather, ParallelRollouts, Take
    >>> from flowrl.testing import FakeWorkers
    >>> explore(ParallelRollouts(FakeWorkers(), fragment_length=4) | Take(2) | AsyncGather(), runs=5)

    Args:
        plan: A plan that ends. Add `Take(n)` to an endless one.
        check: Takes the list of one run's results, and raises or returns False if they are wrong. By default, all runs
            must give the same results, in any order. Faults lose items, so with faults and no check the runs only need
            to finish.
        runs: The number of runs, which have the seeds from 0 to `runs - 1`.
        fault_rate: The probability, at each reply, that some actor dies or hangs.

    Raises:
        AssertionError: A run failed. The message gives the order of replies, and the call that repeats the run.
        ConfigError: An argument is wrong, or the plan's actors are already running.
    """
    first: list[Fingerprint] | None = None
    for seed in range(check_count("explore", "runs", runs)):
        arrivals = _arrivals(plan, seed, (), fault_rate)
        try:
            with _without_restart_warnings():
                results = _run(plan, arrivals)
            if check is not None:
                if (verdict := check(results)) is not None and not verdict:
                    raise AssertionError(f"the check returned {verdict!r}")
            elif not fault_rate:
                found = [fingerprint(result, "a result") for result in results]
                _compare(first := found if first is None else first, found)
        except Exception as error:
            events = ", ".join(arrivals.history[:SHOWN_EVENTS]) + (", ..." if arrivals.history[SHOWN_EVENTS:] else "")
            faults = f", fault_rate={fault_rate!r}" if fault_rate else ""
            raise AssertionError(
                f"the plan fails under seed {seed}: {str(error) or type(error).__name__}\n"
                f"What arrived: {events or 'nothing'}\nTo repeat it: run_plan(plan, seed={seed}{faults})"
            ) from error


def _arrivals(plan: Stream[T], seed: int, order: Iterable[int | str], fault_rate: float) -> Arrivals:
    if not isinstance(plan, Stream | ParallelStream):
        raise ConfigError(f"the first argument must be a plan, not a {type(plan).__name__}")
    plan.check()
    groups = [resource for resource in plan.resources.values() if isinstance(resource, ActorGroup)]
    for group in groups:
        if group.running:
            raise ConfigError(f"{group.name} must start afresh for a run to repeat; leave its with block first")
    return Arrivals(groups, seed=seed, order=order, fault_rate=check_fraction("run_plan", "fault_rate", fault_rate))


def _run(plan: Stream[T], arrivals: Arrivals) -> list[T]:
    with contextlib.closing(Run(plan.stages, executor=arrivals).results()) as running:
        results = list(itertools.islice(running, MAX_RESULTS + 1))
    if len(results) > MAX_RESULTS:
        raise ConfigError(f"the plan has not ended after {MAX_RESULTS} results; add | Take(n) to it")
    return results


def _compare(first: list[Fingerprint], found: list[Fingerprint]) -> None:
    missing = list(collections.Counter(first) - collections.Counter(found))
    extra = list(collections.Counter(found) - collections.Counter(first))
    if missing or extra:
        detail = difference(missing[0], extra[0]) if missing and extra else f"{len(found)} instead of {len(first)}"
        raise AssertionError(f"its results depend on the arrival order. Compared with seed 0, {detail}")


@contextlib.contextmanager
def _without_restart_warnings() -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return "restart" not in vars(record)

    logger = logging.getLogger("flowrl")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
