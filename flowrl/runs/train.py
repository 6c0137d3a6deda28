"""Runs a plan until a stop condition, with reports, checkpoints and a progress display."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import pathlib
import signal
from collections.abc import Callable, Iterable
from typing import Any

from flowrl.dataflow.executor import Executor
from flowrl.dataflow.profile import Profile, profile_of
from flowrl.dataflow.stream import Stream
from flowrl.runs.checkpoint import SaveError
from flowrl.runs.options import RunOptions
from flowrl.runs.progress import announce_start, say, show_progress
from flowrl.runs.recorded import RecordedRun
from flowrl.runs.reporters import Reporter
from flowrl.runs.reports import Report
from flowrl.runs.signals import DeferredSignals

logger = logging.getLogger("flowrl")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a run ended.

    Attributes:
        stopped_by: The condition that was reached, such as `stop_return`; `reporter` if one of those stopped it;
            or `end` if the plan ran out.
        report: The last report, as in `metrics.jsonl`.
        profile: Where the time went. Print it.
        run_dir: The run's folder, if it had one.
        checkpoint: The last checkpoint's folder, if it had one.
    """

    stopped_by: str
    report: Report
    profile: Profile = dataclasses.field(repr=False)
    run_dir: pathlib.Path | None
    checkpoint: pathlib.Path | None


def train(
    plan: Stream[Any],
    *,
    stop_return: float | None = None,
    stop_env_steps: int | None = None,
    stop_updates: int | None = None,
    stop_seconds: float | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    init_from: str | os.PathLike[str] | None = None,
    checkpoint_every_s: float | None = 300.0,
    keep_checkpoints: int = 3,
    checkpoint_replay: bool = False,
    report_every_s: float = 1.0,
    trace: str | os.PathLike[str] | None = None,
    progress: bool = True,
    reporters: Iterable[Reporter] = (),
    seed: int | None = None,
    executor: str | Executor | None = None,
) -> Outcome:
    """Runs a plan until the first of the stop conditions, or until it ends. The conditions span resumes.

    On SIGINT or SIGTERM it saves and closes the run, and then raises `KeyboardInterrupt` or `SystemExit`.

    Args:
        plan: What to run.
        stop_return: The mean return of the last evaluation, or without evaluation, of the last 100 episodes.
        stop_env_steps: Steps of all the training envs together.
        stop_updates: Updates of all learners together.
        stop_seconds: Time spent running, without start-up.
        run_dir: A new or empty folder for reports and checkpoints. By default nothing is written.
        resume: Whether to go on from the newest checkpoint in `run_dir`. If it has none, the run starts afresh.
        init_from: A run's folder, or a checkpoint's, to take the first weights and normalizers from.
        checkpoint_every_s: The time between checkpoints. With None, one is saved only at the end.
        keep_checkpoints: How many of the newest to keep, beside the one with the best return.
        checkpoint_replay: Whether checkpoints include replay buffers.
        report_every_s: The time between reports.
        trace: A file to write a timeline to, for Perfetto.
        progress: Whether to show the reports, and at the end the bottleneck.
        reporters: Functions that get each report: one every `report_every_s`, and one at the end. One that returns
            True stops the run. So does one that raises; its error is raised once the run is saved and closed.
        seed: For the stages and the inline arrival order. By default, that of the plan's resources.
        executor: `"inline"` or `"ray"`, for all actors, whatever the plan's resources say.
    """
    options = RunOptions.among(locals())
    return train_recorded(RecordedRun(plan, options, seed=seed, executor=executor, reporters=reporters))


def train_recorded(recorded: RecordedRun) -> Outcome:
    """Opens the run, trains it to its options' stop conditions, and closes it."""
    options, checkpoint = recorded.options, None
    if options.progress:
        announce_start()
    with recorded, DeferredSignals(signal.SIGINT, signal.SIGTERM) as signals:
        if options.progress and recorded.resumed_from is not None:
            say(f"Resuming from {recorded.resumed_from.path}")
        with show_progress() if options.progress else contextlib.nullcontext(lambda report: None) as show:
            reason = _stop_reason(recorded)
            unchanged = reason is not None and recorded.resumed_from is not None
            try:
                reason = reason or _train(recorded, signals, show)
            finally:
                show(last := recorded.last_report if reason == "reporter" else recorded.report())
        if unchanged and recorded.resumed_from is not None:
            checkpoint = recorded.resumed_from.path
        elif recorded.folder is not None:
            checkpoint = recorded.save(drain=False)
        profile = profile_of(recorded.run)
        if options.progress and not unchanged:
            say(profile.verdict if reason or checkpoint is None else f"Saved {checkpoint}")
        with signals.exit_deadline():  # Signals are still held back, so that Ray is not left half stopped.
            recorded.close(write_profile=not unchanged)
    signals.raise_received()
    recorded.reporters.raise_held()
    assert reason is not None
    run_dir = None if recorded.folder is None else recorded.folder.path
    return Outcome(stopped_by=reason, report=last, profile=profile, run_dir=run_dir, checkpoint=checkpoint)


def _train(recorded: RecordedRun, signals: DeferredSignals, show: Callable[[Report], None]) -> str | None:
    """Returns the stop condition that was reached, or None after a signal."""
    run, every_s = recorded.run, recorded.options.checkpoint_every_s if recorded.folder else None
    saved_s = 0.0
    while (reason := _stop_reason(recorded)) is None and signals.received is None:
        if recorded.report_due:
            show(recorded.report())
            if recorded.reporters.stop:
                return "reporter"
        try:
            if every_s is not None and run.elapsed_s - saved_s >= every_s:
                _try_to_save(recorded)
                saved_s = run.elapsed_s
            run.advance()
        except Exception:
            if signals.received is None:
                raise
            # A scheduler signals every process of a job at once. The actors' end must not cost the checkpoint.
    return reason


def _try_to_save(recorded: RecordedRun) -> None:
    try:
        recorded.save()
    except SaveError as error:
        logger.warning("%s; training goes on, and will try again", error)


def _stop_reason(recorded: RecordedRun) -> str | None:
    options, monitor = recorded.options, recorded.monitor
    for name, limit, value in (
        ("stop_return", options.stop_return, monitor.score()),
        ("stop_env_steps", options.stop_env_steps, monitor.count("env_steps")),
        ("stop_updates", options.stop_updates, monitor.count("updates")),
        ("stop_seconds", options.stop_seconds, monitor.elapsed_s),
    ):
        if limit is not None and value is not None and value >= limit:
            return name
    return "end" if recorded.run.done else None
