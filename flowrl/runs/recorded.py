"""A run together with its reports, its folder and its checkpoints."""

from __future__ import annotations

import contextlib
import pathlib
from collections.abc import Collection, Iterable
from typing import Self

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.inspect.profile import profile_of
from flowrl.dataflow.inspect.trace import TraceFile
from flowrl.dataflow.stream import AnyStream
from flowrl.errors import ConfigError
from flowrl.runs.config.options import RunOptions
from flowrl.runs.config.plan_call import config_behind
from flowrl.runs.config.scalars import Settings
from flowrl.runs.making import as_plan, make_run
from flowrl.runs.origin import find_settings
from flowrl.runs.paths import local_path, trace_path
from flowrl.runs.reporting.reporters import Reporter, Reporters
from flowrl.runs.reporting.reports import Monitor, Report
from flowrl.runs.saver import Saver
from flowrl.runs.saving.checkpoint import Checkpoint
from flowrl.runs.saving.checkpoints import find_checkpoint
from flowrl.runs.saving.folder import RunFolder
from flowrl.runs.saving.holders import check_saveable
from flowrl.runs.saving.restoring import Initializing, Resuming, naming_edits, state_to_resume


class RecordedRun:
    """Making one checks the plan. `open()` then checks everything else that it can before Ray starts.

    Args:
        plan: What to run.
        options: What to read and write.
        seed: For the stages and the inline arrival order.
        executor: Where all actors go.
        settings: Stored in the folder, so that the command line can repeat or resume the run. By default,
            those of the config that made the plan.
        reporters: They get each report.
    """

    def __init__(
        self,
        plan: AnyStream,
        options: RunOptions,
        *,
        seed: int | None = None,
        executor: str | Executor | None = None,
        settings: Settings | None = None,
        reporters: Iterable[Reporter] = (),
    ) -> None:
        options.require_folder()
        self.options = options
        self.reporters = Reporters(reporters)
        plan = as_plan(plan)
        if (config := config_behind(plan)) is not None:
            from flowrl.runs.config.unused import warn_of_unused  # It loads JAX, which other plans do without.

            warn_of_unused(config, plan)
        if settings is None and options.run_dir is not None:
            settings = find_settings(plan, options, seed, executor)
        self._trace = None if options.trace is None else TraceFile(trace_path(options.trace))
        self.run = make_run(plan, seed=seed, executor=executor, trace=self._trace)
        self.monitor = Monitor(self.run)
        self.folder: RunFolder | None = None
        self.resumed_from: Checkpoint | None = None
        self._settings = settings
        self._facts = {"seed": self.run.seed, "stages": plan.stage_names}
        self._reported_s = 0.0
        self.last_report: Report = {}
        self.saving = Saver(self.run, self.monitor, options, settings)
        self._cleanup = contextlib.ExitStack()

    def open(self) -> Self:
        options = self.options
        for resource in self.run.resources.values():
            resource.check()
        with contextlib.ExitStack() as cleanup:
            if options.run_dir is not None:
                self.folder = RunFolder(local_path("run_dir", options.run_dir), resume=options.resume)
                cleanup.callback(self.folder.release)
                self.resumed_from = self.folder.checkpoints.find()
            with contextlib.ExitStack() as loading:
                restore = self._restore(loading)
                if self._trace is not None:
                    cleanup.enter_context(self._trace)
                cleanup.callback(self.run.open(restore).close)
            if self.folder is not None:
                check_saveable(self.run)
                self._begin_in(self.folder)
            self._cleanup = cleanup.pop_all()
        self.run.start_clock()
        return self

    @property
    def report_due(self) -> bool:
        return self.run.elapsed_s - self._reported_s >= self.options.report_every_s

    def report(self, *, tell: bool = True) -> Report:
        """Makes a report, writes it to the folder, and with `tell`, hands it to the reporters."""
        report = self.last_report = self.monitor.report()
        if self.folder is not None:
            self.folder.append(report)
        if tell:
            self.reporters.tell(report)
        self._reported_s = self.run.elapsed_s  # After them, so that slow ones leave time to train.
        return report

    def save(self, *, drain: bool = True) -> pathlib.Path:
        """Writes a checkpoint. Without `drain`, no item beyond the current one is trained on first."""
        return self.saving.save(self._folder_to_save_to(), drain=drain)

    def save_last(self, *, finish_item: bool = True, leave_out: Collection[str] = ()) -> pathlib.Path:
        """Writes a checkpoint of a run that was stopped or has failed. What is dead, hangs or raises is left out.

        Any thread may call it. Without `finish_item` it runs no stage, and each wait in it has a limit.
        `leave_out` names stages and resources that were cut off in a call, so that their state may be half changed.
        """
        return self.saving.save_last(self._folder_to_save_to(), finish_item=finish_item, cut_off=leave_out)

    def close(self, *, write_profile: bool = True) -> None:
        if write_profile and self.folder is not None and not self.run.closed:
            self._cleanup.callback(self.folder.write_profile, profile_of(self.run).to_dict())
        self._cleanup.close()

    def _folder_to_save_to(self) -> RunFolder:
        if self.folder is None:
            raise ConfigError("this run has no folder to save to; start it with run_dir=")
        return self.folder

    def _restore(self, loading: contextlib.ExitStack) -> Resuming | Initializing | None:
        """The saved state can be read until `loading` closes."""
        restore: Resuming | Initializing
        if self.folder is not None and (checkpoint := self.resumed_from) is not None:
            state = loading.enter_context(state_to_resume(checkpoint, self.folder.checkpoints))
            with naming_edits(checkpoint):
                self.monitor.set_state(state["monitor"])
            restore = Resuming(checkpoint, state)
        elif self.options.init_from is not None:
            checkpoint = find_checkpoint(local_path("init_from", self.options.init_from))
            with naming_edits(checkpoint):
                restore = Initializing(loading.enter_context(checkpoint.streamed()))
        else:
            return None
        with naming_edits(checkpoint):
            restore.check(self.run)
        return restore

    def _begin_in(self, folder: RunFolder) -> None:
        folder.checkpoints.set_aside_after(self.resumed_from)
        reports = self.resumed_from.summary["reports"] if self.resumed_from else 0
        folder.begin(self._facts, self._settings, reports=reports, elapsed_s=self.monitor.elapsed_s)
