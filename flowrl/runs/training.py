"""The steps of `train`, from opening a run to closing it, and the time that each gets after a signal."""

from __future__ import annotations

import contextlib
import functools
import logging
import pathlib
from collections.abc import Callable
from types import FrameType

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.inspect.profile import Profile, profile_of
from flowrl.errors import ConfigError
from flowrl.runs.recorded import RecordedRun
from flowrl.runs.reporting.progress import announce_start, say, show_progress
from flowrl.runs.reporting.reports import Report
from flowrl.runs.saving.checkpoint import SaveError
from flowrl.runs.stopping.cut_off import Stack, half_changed, in_update, place, spares_driver, stack_at, stack_of
from flowrl.runs.stopping.watchdog import UNWIND_S, CutOff, Stop
from flowrl.runtime.session import SESSION

logger = logging.getLogger("flowrl")

ITEM_S = 5.0
"""After a signal, how long the item under way may take, or a reporter."""

UPDATE_S = 20.0
"""The same, while a learner compiles or updates, or while cutting it off would cost a state of the user's."""

CLOSE_S = 8.0
"""After a signal, how long closing may take."""

DISK_S = 25.0
"""After a signal, how long the last save may make no progress. It leaves out a state that hangs sooner."""


class Training:
    """The steps of `train`. Once a stop is requested, each has a time limit.

    Attributes:
        reason: The stop condition that was reached.
        checkpoint: The one that holds the run's last state.
    """

    profile: Profile

    def __init__(self, recorded: RecordedRun, stop: Stop) -> None:
        self.reason: str | None = None
        self.checkpoint: pathlib.Path | None = None
        self._recorded = recorded
        self._stop = stop
        self._display = contextlib.ExitStack()
        self._show: Callable[[Report], None] = lambda report: None
        self._unchanged = False
        self._reported_last = False
        self._untold: Report | None = None

    def open(self) -> None:
        _check_reachable(self._recorded)
        if self._recorded.options.progress:
            announce_start()
        self._recorded.open()

    def run(self) -> None:
        """Trains and saves. If the run is stopped early, it saves what it can."""
        stop, resources = self._stop, self._recorded.run.resources.values()
        stop.claim_signals()
        stop.needs_ray = any(isinstance(one, ActorGroup) and not one.executor.inline for one in resources)
        try:
            cut = stop.attempt(self._work, limit_s=ITEM_S, busy=self._busy, rescue=self._rescue)
        except Exception as error:
            self._fail(error)
        else:
            if self.checkpoint is None and stop.requested:
                self._stop_early(cut)

    def close(self) -> None:
        try:
            self._display.close()
        finally:
            self._recorded.close(write_profile=not self._unchanged)

    def _work(self) -> None:
        recorded = self._recorded
        if recorded.options.progress:
            if recorded.resumed_from is not None:
                say(f"Resuming from {recorded.resumed_from.path}")
            self._show = self._display.enter_context(show_progress())
        self.reason = _stop_reason(recorded)
        self._unchanged = self.reason is not None and recorded.resumed_from is not None
        self.reason = self.reason or self._train()
        if self.reason is None:
            with recorded.run.drained(0.0):  # This finishes the item under way.
                return
        self._reported_last = True
        self._show(recorded.last_report if self.reason == "reporter" else recorded.report())
        self._display.close()
        if self._unchanged and recorded.resumed_from is not None:
            self.checkpoint = recorded.resumed_from.path
        elif recorded.folder is not None:
            self.checkpoint = recorded.save(drain=False)
        self.profile = profile_of(recorded.run)
        if recorded.options.progress and not self._unchanged:
            say(self.profile.verdict)

    def _train(self) -> str | None:
        """Returns the stop condition that was reached, or None once a stop is requested."""
        recorded, stop = self._recorded, self._stop
        run, every_s = recorded.run, recorded.options.checkpoint_every_s if recorded.folder else None
        saved_s = 0.0
        while (reason := _stop_reason(recorded)) is None and not stop.requested:
            if recorded.report_due:
                self._show(recorded.report())
                if recorded.reporters.stop:
                    return "reporter"
            if every_s is not None and run.elapsed_s - saved_s >= every_s:
                _try_to_save(recorded)
                saved_s = run.elapsed_s
            run.advance()
        return None if stop.requested else reason

    def _fail(self, error: Exception) -> None:
        """Saves if the fault lies with the actors or with Ray, since what the driver holds is then sound."""
        stop = self._stop
        if self.checkpoint is None and (stop.requested or spares_driver(error)):
            self._stop_early(error)
        elif not self._reported_last:
            stop.attempt(lambda: self._show(self._recorded.report()), limit_s=ITEM_S)
        if not stop.requested:
            SESSION.raise_if_lost()
            raise error
        if not spares_driver(error):
            logger.warning("while the run was stopping: %s", error)

    def _stop_early(self, cause: BaseException | None) -> None:
        """Saves before it prints or calls a reporter, because those may be what hangs."""
        stop = self._stop
        save = functools.partial(stop.attempt, limit_s=ITEM_S, busy=self._saving, rescue=self._rescue)
        try:
            if cause is None:
                cause = save(self._save_last)
            if cause is not None and self.checkpoint is None:
                save(functools.partial(self._save_last, stack_of(cause)))
        except SaveError as error:
            if stop.requested:
                raise
            logger.warning("%s", error)  # The failure that stopped the run is the one to raise.
        hung = stack_of(cause) if isinstance(cause, CutOff) else None
        stop.attempt(functools.partial(self._say_stopped, hung), limit_s=UNWIND_S)
        if self._untold is not None:
            stop.attempt(functools.partial(self._recorded.reporters.tell, self._untold), limit_s=ITEM_S)

    def _rescue(self, frame: FrameType | None) -> None:
        stack = stack_at(frame)
        if self.checkpoint is None:
            self._save_last(stack)
        self._say_stopped(stack)

    def _save_last(self, cut_at: Stack | None = None) -> None:
        recorded = self._recorded
        if not self._reported_last:
            self._reported_last = True
            self._untold = recorded.report(tell=False)
        if recorded.folder is None:
            return
        if cut_at is None:
            self.checkpoint = recorded.save_last()
        else:
            recorded.run.assembly.dispatcher.paused = True
            self.checkpoint = recorded.save_last(finish_item=False, leave_out=half_changed(recorded.run, cut_at))

    def _say_stopped(self, hung: Stack | None) -> None:
        if self._untold is not None:
            self._show(self._untold)
        self._display.close()
        if hung:
            logger.warning("the run did not stop in time, so the item under way was dropped at %s", place(hung))
        if self._recorded.options.progress:
            say(profile_of(self._recorded.run).verdict if self.checkpoint is None else f"Saved {self.checkpoint}")

    def _busy(self, frame: FrameType | None) -> bool:
        if frame is None:
            return self._saving(frame)
        stack = stack_at(frame)
        if (idle_s := self._recorded.saving.idle_s) is not None:
            return idle_s < (DISK_S if in_update(stack) else ITEM_S)
        return self._stop.waited_s < UPDATE_S and (in_update(stack) or bool(half_changed(self._recorded.run, stack)))

    def _saving(self, frame: FrameType | None) -> bool:
        idle_s = self._recorded.saving.idle_s
        return idle_s is not None and idle_s < DISK_S


def _try_to_save(recorded: RecordedRun) -> None:
    try:
        recorded.save()
    except SaveError as error:
        logger.warning("%s; training goes on, and will try again", error)


def _check_reachable(recorded: RecordedRun) -> None:
    """A dataset never runs out, so a run on one would go on for ever with a condition that it cannot reach."""
    options, monitor = recorded.options, recorded.monitor
    if monitor.offline and options.stop_env_steps:
        raise ConfigError(
            "stop_env_steps would never be reached, because the plan learns from a dataset; set stop_updates"
        )
    if monitor.offline and options.stop_return is not None and not monitor.evaluates:
        raise ConfigError(
            "stop_return would never be reached, because the plan learns from a dataset and does not evaluate; "
            "give it an env to evaluate on, or set stop_updates"
        )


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
