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
    """How a run ended. `flowrl.train` returns one.

    Attributes:
        stopped_by: The stop condition that was reached, such as `"stop_return"`. It is `"reporter"` if a reporter
            stopped the run, and `"end"` if the plan had no more results.
        report: The run's last report, which is a dict like a line of `metrics.jsonl`.
        profile: The time that each stage took. Print it for a table.
        run_dir: The run's folder, or None if it had none.
        checkpoint: The folder of the last checkpoint, or None if the run had no folder.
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
    """Runs a plan until the first of its stop conditions is reached, or until the plan ends.

    Stop conditions count from the run's first start, across resumes. They are checked between items, so a run can pass
    one by a batch.

    **Checkpoints.** Training waits while a checkpoint is written. A periodic checkpoint first lets the requests in
    flight pass through, for up to 10 s. The last one does not, so that the run stops where it was told to. If a
    periodic checkpoint cannot be written, training goes on with a warning.

    **Resuming.** Each saved state goes back to the stage or resource with the same name and class, and a state that
    finds none is dropped with a warning. The plan that you pass always holds. A warning names each setting that the run
    had changed and that your config leaves at its default. Another plan or env is allowed, with a warning, if the
    checkpoint fits it. Saved replay is dealt out evenly to the plan's shards, and a smaller buffer keeps each shard's
    newest rows. A damaged checkpoint is renamed, never deleted, and the one before is used.

    **Recorded settings.** If one config made the plan's workers, `config.json` holds its settings. The file also names
    the plan if that is an installed plan, unedited; repeat any other with `flowrl train my_module:plan --config FILE`.
    An env that is given as a class is recorded as `module:Class`. Any other object that text cannot express is marked,
    and the file is refused until you fill it in.

    **Signals.** They are handled only if this function is called on the main thread. A SIGHUP that your program
    ignores or handles does not stop the run. A second SIGINT or SIGTERM does not wait for the save, but one that comes
    within 0.3 s of the first does not count, because `timeout` and similar wrappers repeat a signal. The first Ctrl-C
    never ends your program's process. A second raises `KeyboardInterrupt`, and ends the process only if the run has
    not closed 3 s later. Ctrl-C never ends a notebook's kernel or an interactive Python. When flowrl has to end the
    process, it also ends the processes that inline envs have started; after a SIGKILL from outside, those are left.

    **The last save.** On SIGINT, SIGTERM or SIGHUP the run saves and closes. If code hangs where it cannot be
    interrupted, another thread saves and ends the process. The run also saves before it fails for the loss of Ray, or
    of actors that cannot be replaced. Such a last save starts no new actor, and leaves out each part that is dead or
    hung, with a warning. Each time limit is for one call, so a large buffer that keeps answering is saved whole.

    - A replay shard or learner actor is left out if it is lost, or silent for 5 s. A resume goes on with the other
      shards' rows, and with the state that the learner actor last sent.
    - A group of learners whose members are lost, or silent for 10 s, resumes from the state that they last sent.
    - A replay buffer is left out if none of its shards answers. So is your own resource or operator if it was cut off
      in a call, or if its `get_state()` raises or takes 10 s (2 s once another call has timed out). A resume takes
      these from the newest earlier checkpoint that has them, which is kept for as long as it is needed.
    - If reading a learner, a policy or a `PolicyStore` raises or takes 15 s, a resume uses the checkpoint before,
      because the other states would not fit older weights.
    - If exporting the policies raises or takes 20 s, `load_policy`, `flowrl eval` and `flowrl export` use the
      checkpoint before. A resume is not affected.

    Args:
        plan: The plan to run, such as `ppo(PPOConfig())`.
        stop_return: Stop at this mean return. It is the return of the last evaluation if the plan evaluates, and
            otherwise that of the last 100 episodes. With several `Evaluate` stages, the first one counts.
        stop_env_steps: Stop at this many steps of all the training envs together.
        stop_updates: Stop at this many updates of all learners together.
        stop_seconds: Stop after this many seconds of running, not counting start-up.
        run_dir: A folder for settings, reports and checkpoints. Unless the run resumes, the folder must be new or
            empty, apart from a job's log (`*.log`, `*.out` or `*.err`). By default nothing is written.
        resume: Whether to continue from the newest checkpoint in `run_dir`. If there is none, the run starts from
            scratch.
        init_from: A run's folder, or a checkpoint's. Each policy takes its first weights and normalizers from the saved
            policy of the same name. This is ignored once the run has a checkpoint of its own to resume from. A policy
            that was trained offline keeps its observation statistics and skips the random warm-up.
        checkpoint_every_s: The seconds between checkpoints. With None, a checkpoint is saved only at the end.
        keep_checkpoints: How many of the newest checkpoints to keep, in addition to the one with the best return.
        checkpoint_replay: Whether checkpoints include replay buffers and their priorities.
        report_every_s: The seconds between reports.
        trace: A JSON file to write a timeline to, which Perfetto opens. The file's folder must exist. An earlier trace
            is replaced, and any other file is refused. Spans are written as they come, so the trace of a killed run
            opens too. At 256 MiB the trace ends with a warning. Each actor's spans use its own machine's clock.
        progress: Whether to show the reports, and at the end the bottleneck.
        reporters: Functions that are each called with their own copy of every report, including the last. Training
            waits for them. A reporter that returns True stops the run. So does one that raises, and its exception is
            raised again once the run is saved and closed.
        seed: Seeds the stages, and the order in which inline actors' replies arrive. By default it is the seed of the
            plan's resources.
        executor: `"inline"`, `"ray"` or an executor. It decides where all actors run, whatever the plan's resources
            say.

    Returns:
        Why the run stopped, with its last report, its profile and its folders.

    Raises:
        ConfigError: An argument is wrong, the stages do not fit together, the folder holds another run, or the
            checkpoint does not fit the plan. A checkpoint does not fit other network shapes, another kind of optimizer,
            normalization that was turned on or off, or other `info_fields` than those of its saved replay.
        StageError: Code raised an exception inside the running plan. The run is not saved, because a stage was cut off
            in the middle of an item.
        ActorLostError: An actor did not start, or more actors were lost than `max_restarts` allows.
        StallError: Every source is waiting, and nothing under way could change that.
        SaveError: The last checkpoint could not be written.
        KeyboardInterrupt: The run was stopped by SIGINT, and has been saved if it has a folder.
        SystemExit: The same, for SIGTERM or SIGHUP.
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
