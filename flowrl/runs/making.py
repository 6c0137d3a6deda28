"""Makes a run of a plan from a user's arguments."""

from __future__ import annotations

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.inspect.trace import TraceFile
from flowrl.dataflow.runner.run import Run
from flowrl.dataflow.sources import ParallelSource
from flowrl.dataflow.stream import AnyStream, ParallelStream, Stream
from flowrl.errors import ConfigError, check_count
from flowrl.runtime.executor import as_executor


def as_plan(plan: object) -> AnyStream:
    """Returns `plan` if it is one. A stream that lacks its gather passes, for the wiring check to explain."""
    if not isinstance(plan, Stream | ParallelStream | ParallelSource):
        hint = "; call the function with its config first" if callable(plan) else ""
        raise ConfigError(f"a plan must be a Stream, not {type(plan).__name__}{hint}")
    return plan if isinstance(plan, Stream) else Stream(plan)


def make_run(
    plan: AnyStream, *, seed: int | None, executor: str | Executor | None, trace: TraceFile | None = None
) -> Run:
    """A run that has been checked, and not yet opened."""
    return Run(
        as_plan(plan).stages,
        seed=None if seed is None else check_count("the run", "seed", seed, minimum=0),
        executor=None if executor is None else as_executor(executor),
        trace=trace,
    )
