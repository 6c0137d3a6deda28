"""A run that its caller steps through, as in a notebook."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import pathlib
import time
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.context import Item
from flowrl.dataflow.inspect.profile import Profile, profile_of
from flowrl.dataflow.plan.editing import resolve
from flowrl.dataflow.plan.gathers import Gather
from flowrl.dataflow.plan.step import locate
from flowrl.dataflow.runner.pipeline import NOTHING
from flowrl.dataflow.stream import Stream
from flowrl.errors import ConfigError, FlowrlError
from flowrl.runs.config.options import RunOptions
from flowrl.runs.recorded import RecordedRun
from flowrl.runs.reporting.reporters import Reporter
from flowrl.runs.reporting.reports import Report
from flowrl.runs.saving.checkpoint import SaveError
from flowrl.runs.stopping.cut_off import half_changed, spares_driver, stack_of
from flowrl.runs.stopping.signals import DeferredSignals, saving_at_termination
from flowrl.visibility import internal

logger = logging.getLogger("flowrl")

T = TypeVar("T")


def start(
    plan: Stream[T],
    *,
    seed: int | None = None,
    executor: str | Executor | None = None,
    trace: str | os.PathLike[str] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    init_from: str | os.PathLike[str] | None = None,
    keep_checkpoints: int = 3,
    checkpoint_replay: bool = False,
    reporters: Iterable[Reporter] = (),
    report_every_s: float = 1.0,
) -> RunHandle[T]:
    """Starts a plan's resources, and returns a handle that runs the plan one result at a time.

    Operators, envs and networks that are defined in a notebook or in `__main__` travel to the workers by value, so
    build the plan again after you redefine one. To keep Ray up from one run to the next, make the runs inside `with
    flowrl.RayExecutor():`.

    Args:
        plan: The plan to run.
        seed: Seeds the stages, and the order in which inline actors' replies arrive. By default it is the seed of the
            plan's resources.
        executor: `"inline"`, `"ray"` or an executor. It decides where all actors run, whatever the plan's resources
            say.
        trace: A JSON file to write a timeline to, as in `flowrl.train`.
        run_dir: A folder that `report()` and `save()` write to. Unless the run resumes, it must be new or empty.
        resume: Whether to continue from the newest checkpoint in `run_dir`. If there is none, the run starts from
            scratch.
        init_from: A run's folder, or a checkpoint's, to take the first weights and normalizers from.
        keep_checkpoints: How many of the newest checkpoints to keep, in addition to the one with the best return.
        checkpoint_replay: Whether checkpoints include replay buffers and their priorities.
        reporters: Functions that are called with each report. If there are any, the run also reports by itself, at
            intervals while `next(run)` works and at its end. A reporter that returns True or raises ends the run, which
            is first saved if it has a folder.
        report_every_s: The seconds between the reports that the run makes by itself.

    Returns:
        The open run. Close it, or use it in a `with` block.

    Raises:
        ConfigError: An argument is wrong, the stages do not fit together, the folder holds another run, or the
            checkpoint does not fit the plan.

    >>> from flowrl import Chunk, Map, Stream
    >>> with start(Stream(range(10)) | Map(str) | Chunk(2)) as run:
    ...     next(run), run.last("Map")
    (['0', '1'], '1')
    """
    recorded = RecordedRun(plan, RunOptions.among(locals()), seed=seed, executor=executor, reporters=reporters)
    run = recorded.run
    if run.resources and any(other._run.stages is run.stages and not other.closed for other in _handles):
        logger.warning(
            "an earlier run of this plan is still open, so %s go on from where they are; "
            "to start afresh, close() that run first, or build the plan again",
            ", ".join(run.resources),
        )
    return RunHandle(recorded.open())


class RunHandle(Generic[T]):
    """An open run, which you step through as an iterator. Only `flowrl.start` makes one.

    `next(run)` works until the plan's next result. Between results the driver rests, and actors finish only the
    requests that they already have. Leaving a `for` loop therefore only pauses the run.

    Ctrl-C raises `KeyboardInterrupt` once the item under way is through, and the run can go on with no item lost or
    repeated. A second Ctrl-C does not wait, and closes the run.

    The run also closes when it ends or fails, at the end of a `with` block, when the handle is garbage-collected, and
    when Python exits. `last`, `profile`, `report` and `waiting` still work after that.

    A run with a folder saves before it raises for the loss of Ray, or of actors that cannot be replaced. It also saves,
    and raises `SystemExit`, on a SIGTERM or SIGHUP for which your program has no handler. It first finishes the item
    under way, with no time limit. With a handler of your own, set a flag in it, and call `save()` from your loop.
    """

    @internal
    def __init__(self, recorded: RecordedRun, /) -> None:
        self._recorded = recorded
        self._run = recorded.run
        self._ready: deque[T] = deque()
        self._results = 0
        self._worked_s = 0.0
        self._state = "open"
        self._last_profile: Profile | None = None
        self._last_waiting = ""
        cleanup = contextlib.ExitStack()
        cleanup.callback(recorded.close)
        if recorded.folder is not None:
            cleanup.enter_context(saving_at_termination(recorded.save_last))
        # An exit hook of its own, made after Ray's, runs while Ray is still up. That of `finalize` may not.
        self._release = weakref.finalize(self, cleanup.close)
        self._release.atexit = False
        atexit.register(self._release)
        cleanup.callback(atexit.unregister, self._release)
        _handles.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not self._ready and not self.closed:
            with DeferredSignals() as signals:
                self._work(signals)
            signals.raise_received()  # A result that came with the interrupt waits for the next call.
        if self._ready:
            self._results += 1
            return self._ready.popleft()
        if self._state == "ended":
            raise StopIteration
        raise FlowrlError(f"this run is {self._state}, and cannot go on; begin another with flowrl.start(plan)")

    def _work(self, signals: DeferredSignals) -> None:
        run, reporters, started = self._run, self._recorded.reporters, time.monotonic()
        try:
            try:
                while not self._ready and not (run.done or reporters.stop) and signals.received is None:
                    if (item := run.advance()) is not NOTHING:
                        self._ready.append(item)
                    if reporters and (run.done or self._recorded.report_due):
                        self._recorded.report()
            finally:
                self._worked_s += time.monotonic() - started
        except BaseException as error:  # An item was cut off inside a stage, so going on would lose it.
            try:
                if isinstance(error, Exception) and self._recorded.folder is not None and spares_driver(error):
                    self._recorded.save_last(finish_item=False, leave_out=half_changed(run, stack_of(error)))
            except SaveError as unsaved:
                logger.warning("%s", unsaved)
            finally:
                self._close(f"closed after {type(error).__name__}")
            raise
        self._obey_reporters()
        if run.done:
            self._close("ended")

    def _obey_reporters(self) -> None:
        recorded = self._recorded
        if recorded.reporters.stop and not self.closed:
            try:
                if recorded.folder is not None:
                    self.save()
            finally:
                self._close("ended")
        recorded.reporters.raise_held()

    @property
    def closed(self) -> bool:
        """Whether the run has ended, failed or been closed."""
        return self._state != "open"

    @property
    def resources(self) -> Mapping[str, Any]:
        """The run's workers, learners, buffers and other resources, by name. They are live while the run is open."""
        return dict(self._run.resources)

    def last(self, stage: str) -> Item:
        """Returns the last item that a stage yielded.

        Of the stages on actors, only the one just before a gather can be asked, because the items of the others never
        reach the driver. To see those, insert a `Tap` and run the plan inline.

        Args:
            stage: The stage's full name, or any unique ending of it.

        Raises:
            ConfigError: No single stage has that name, or the stage's items stay on its actors.
            FlowrlError: The stage has yielded nothing so far.
        """
        sites = {site.name: site for site in locate(self._run.stages)}
        site = shown = sites[resolve(stage, sites)]
        if site.actors is not None:
            gather = next(s for s in sites.values() if isinstance(s.step, Gather) and site in s.upstream())
            if gather.inputs != (site,):
                raise ConfigError(
                    f"{site.name} runs on {site.actors!r}, and its items stay there; to see them, start "
                    f"plan.insert_after({site.name!r}, Tap(seen.append)) with executor='inline', where seen is a list"
                )
            shown = gather
        if (item := self._run.assembly.nodes[shown.name].last) is NOTHING:
            raise FlowrlError(f"{site.name} has yielded nothing so far; run.profile() shows how far items have come")
        return item

    def profile(self) -> Profile:
        """Returns the time that each stage has taken so far. Pauses between results do not count."""
        return self._last_profile or profile_of(self._run, elapsed_s=self._worked_s)

    def report(self) -> Report:
        """Returns a report of the run's figures, as `flowrl.train` would make it at this moment.

        The report also goes to the run's folder and to its reporters. The plan's metrics are means since the previous
        report, and `elapsed_s` includes the pauses between results.
        """
        report = self._recorded.report()
        self._obey_reporters()
        return report

    def save(self) -> pathlib.Path:
        """Writes a checkpoint to the run's `run_dir`. The run can go on afterwards.

        Returns:
            The checkpoint's folder.

        Raises:
            ConfigError: The run was started without `run_dir`.
            SaveError: The checkpoint could not be written.
            FlowrlError: The run is closed.
        """
        if self.closed:
            raise FlowrlError(f"this run is {self._state}, so it can no longer be saved")
        with DeferredSignals() as signals:
            path = self._recorded.save(drain=False)
        signals.raise_received()
        return path

    def waiting(self) -> str:
        """Returns one line for each source, saying what it waits for, or what it waited for when the run closed."""
        return self._last_waiting if self.closed else self._run.assembly.dispatcher.waiting()

    def close(self) -> None:
        """Stops the run and closes its resources. Closing it again does nothing."""
        self._close("closed")

    def _close(self, state: str) -> None:
        if self.closed:
            return
        try:
            with contextlib.suppress(Exception):  # These call stages' code, which may be what has just failed.
                self._last_profile = self.profile()
                self._last_waiting = self.waiting()
        finally:
            self._state = state
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        counters = self._run.telemetry.counters
        counts = [f"results={self._results}"]
        counts += [f"{name}={counters[name]}" for name in ("env_steps", "updates") if name in counters]
        return f"<RunHandle {self._state}: {', '.join(counts)}, worked {self._worked_s:.1f} s>"


_handles: weakref.WeakSet[RunHandle[Item]] = weakref.WeakSet()
