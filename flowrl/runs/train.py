"""Runs a plan until a stop condition, with reports, checkpoints and a progress display."""

from __future__ import annotations

import dataclasses
import os
import pathlib
from collections.abc import Iterable

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.inspect.profile import Profile
from flowrl.dataflow.stream import AnyStream
from flowrl.runs.config.options import RunOptions
from flowrl.runs.recorded import RecordedRun
from flowrl.runs.reporting.reporters import Reporter
from flowrl.runs.reporting.reports import Report
from flowrl.runs.stopping.watchdog import stopping
from flowrl.runs.training import CLOSE_S, Training
from flowrl.visibility import internal_attributes


@internal_attributes("__init__")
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
    plan: AnyStream,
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

    On SIGINT, SIGTERM or SIGHUP it saves and closes the run, and then raises `KeyboardInterrupt` or `SystemExit`.
    If code hangs where it cannot be interrupted, it saves and ends the process. It also saves before it raises
    for the loss of Ray, or of actors that cannot be replaced.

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
    with stopping() as stop:
        training = Training(recorded, stop)
        # Until it has started there is nothing to save, so a signal does not wait.
        if stop.attempt(training.open, limit_s=0.0, unwind_s=CLOSE_S) is None:
            try:
                training.run()
            finally:
                stop.attempt(training.close, limit_s=CLOSE_S)
    recorded.reporters.raise_held()
    assert training.reason is not None
    return Outcome(
        stopped_by=training.reason,
        report=recorded.last_report,
        profile=training.profile,
        run_dir=None if recorded.folder is None else recorded.folder.path,
        checkpoint=training.checkpoint,
    )
