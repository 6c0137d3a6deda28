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
    """Runs a plan to its end with every actor inline, and returns its results. The same call repeats exactly.

    >>> from flowrl import AsyncGather, Map, ParallelRollouts, Take
    >>> from flowrl.testing import FakeWorkers
    >>> plan = ParallelRollouts(FakeWorkers(num_workers=3), fragment_length=4) | AsyncGather()
    >>> run_plan(plan | Map(lambda batch: batch.origins[0].worker) | Take(4), order=[2, 2, 2, 0])
    [2, 2, 2, 0]

    Args:
        plan: It must end; add `Take(n)` to one that does not.
        seed: Decides the arrival order and the faults, and nothing else.
        order: Who replies first, second and so on, after which the seed takes over. An entry is an actor, as in
            `"workers[1]"`, or its index if the plan has one group. `"kill workers[1]"` ends that actor.
        fault_rate: The chance, at each reply, that some actor dies, or hangs until a timeout replaces it.
    """
    return _run(plan, _arrivals(plan, seed, order, fault_rate))


def explore(
    plan: Stream[T], check: Callable[[list[T]], object] | None = None, *, runs: int = 50, fault_rate: float = 0.0
) -> None:
    """Runs a plan as `run_plan` does, with the seeds from 0 to `runs - 1`, and checks each run's results.

    Raises `AssertionError` for the first run that fails, with the call that repeats it.

    Args:
        plan: It must end; add `Take(n)` to one that does not.
        check: Gets a run's results, and raises or returns False if they are wrong. By default, all runs must
            give the same results, in any order; with faults, which lose items, they need only finish.
        runs: How many orders to try.
        fault_rate: As for `run_plan`.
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
