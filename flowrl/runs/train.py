"""Runs a plan until a stop condition, with reports and a progress display."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pathlib
import signal
from collections.abc import Callable, Mapping
from typing import Any

from flowrl.dataflow.executor import Executor
from flowrl.dataflow.run import Run
from flowrl.dataflow.stream import Stream
from flowrl.runs.folder import RunFolder
from flowrl.runs.making import make_run
from flowrl.runs.options import RunOptions
from flowrl.runs.progress import show_progress
from flowrl.runs.reports import Monitor, Report
from flowrl.runs.signals import DeferredSignals

REPORT_EVERY_S = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a run ended.

    Attributes:
        stopped_by: The condition that was reached, such as `stop_return`, or `end` if the plan ran out.
        report: The last report, as in `metrics.jsonl`.
        run_dir: The run's folder, if it had one.
    """

    stopped_by: str
    report: Report
    run_dir: pathlib.Path | None


def train(
    plan: Stream[Any],
    *,
    stop_return: float | None = None,
    stop_env_steps: int | None = None,
    stop_updates: int | None = None,
    stop_seconds: float | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
    seed: int | None = None,
    executor: str | Executor | None = None,
) -> Outcome:
    """Runs a plan until the first of the stop conditions, or until it ends.

    SIGINT and SIGTERM end the run cleanly, with a last report, and then raise `KeyboardInterrupt` and
    `SystemExit` as usual.

    Args:
        plan: What to run. Its resources start afresh.
        stop_return: The mean return of the last evaluation, or without evaluation, of the last 100 episodes.
        stop_env_steps: Steps of all the training envs together.
        stop_updates: Updates of all learners together.
        stop_seconds: Time since start-up ended.
        run_dir: A new or empty folder for `metrics.jsonl`. By default nothing is written.
        progress: Whether to show the reports.
        seed: For the stages and the inline arrival order. By default, that of the plan's resources.
        executor: `"inline"` or `"ray"`, for all actors, whatever the plan's resources say.
    """
    options = RunOptions(
        stop_return=stop_return,
        stop_env_steps=stop_env_steps,
        stop_updates=stop_updates,
        stop_seconds=stop_seconds,
        run_dir=None if run_dir is None else os.fspath(run_dir),
        progress=progress,
    )
    return train_run(make_run(plan, seed=seed, executor=executor), options)


def train_run(run: Run, options: RunOptions, settings: Mapping[str, Any] | None = None) -> Outcome:
    """Does the work of `train`. `settings` are stored with the run, so that it can be repeated."""
    folder = None if options.run_dir is None else RunFolder(pathlib.Path(options.run_dir))
    monitor = Monitor(run)
    reporters: list[Callable[[Report], None]] = []

    def report() -> Report:
        made = monitor.report()
        for reporter in reporters:
            reporter(made)
        return made

    with run, DeferredSignals(signal.SIGINT, signal.SIGTERM) as signals, contextlib.ExitStack() as display:
        if folder is not None:
            folder.create(run.seed, settings)
            reporters.append(folder.write)
        if options.progress:
            reporters.append(display.enter_context(show_progress()))
        try:
            next_report_s = REPORT_EVERY_S
            while (reason := _stop_reason(run, monitor, options)) is None and signals.received is None:
                run.advance()
                if run.elapsed_s >= next_report_s:
                    next_report_s = run.elapsed_s + REPORT_EVERY_S
                    report()
        finally:
            last = report()
    signals.raise_received()
    assert reason is not None
    return Outcome(stopped_by=reason, report=last, run_dir=None if folder is None else folder.path)


def _stop_reason(run: Run, monitor: Monitor, options: RunOptions) -> str | None:
    for name, limit, value in (
        ("stop_return", options.stop_return, monitor.score()),
        ("stop_env_steps", options.stop_env_steps, monitor.count("env_steps")),
        ("stop_updates", options.stop_updates, monitor.count("updates")),
        ("stop_seconds", options.stop_seconds, monitor.elapsed_s),
    ):
        if limit is not None and value is not None and value >= limit:
            return name
    return "end" if run.done else None
