"""Reads a run's state and writes it as a checkpoint. A run's last save leaves out what it cannot get in time.

The docstring of `flowrl.train` lists those parts and their time limits. `deadlines.within_on_this_thread` says on which
thread a user's `get_state()` is called.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import pathlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

from flowrl.dataflow.actors.group import ReplacedError
from flowrl.dataflow.failure import describe
from flowrl.dataflow.resource import Resource
from flowrl.dataflow.runner.run import Run
from flowrl.errors import FlowrlError
from flowrl.replay.buffer import ReplayBuffer
from flowrl.replay.streamed import StreamedArray, map_streamed
from flowrl.runs.config.options import RunOptions
from flowrl.runs.config.scalars import Settings
from flowrl.runs.export.exporter import PolicyExporter
from flowrl.runs.reporting.reports import Monitor
from flowrl.runs.saving.checkpoint import LeftOut, write_checkpoint
from flowrl.runs.saving.folder import RunFolder
from flowrl.runs.saving.holders import Entry, Holder, checked, entry_of, is_users_object, stages_of, state_of
from flowrl.runs.stopping.deadlines import DeadlineError, within, within_on_this_thread
from flowrl.trees import Array, State

logger = logging.getLogger("flowrl")

T = TypeVar("T")

DRAIN_TIMEOUT_S = 10.0
"""How long a checkpoint waits for the requests in flight. It is whole without them."""

# What a last save waits for. Each limit is for one call, so a large buffer takes as long as it needs.
ACTOR_TIMEOUT_S = 5.0
OWN_TIMEOUT_S = 15.0
USERS_TIMEOUT_S = 10.0
EXPORT_TIMEOUT_S = 20.0
IMPATIENT_TIMEOUT_S = 2.0
"""For users' code, once one call has timed out. Many may be waiting for the same thing."""


class _CutOffError(FlowrlError):
    """A buffer could not be read to its end."""


class _Reader:
    """Gets the parts of an ordinary checkpoint. It waits for each, and an error is the run's."""

    def __init__(self, progress: Callable[[], None]) -> None:
        self.left_out: list[LeftOut] = []
        self._progress = progress

    def get(self, part: LeftOut, read: Callable[[], T], *, users: bool = False) -> T | None:
        """What `read` returns, or None if the part is left out."""
        value = read()
        self._progress()
        return value

    def block(self, name: str, read: Callable[[int, int], Array], start: int, stop: int) -> Array:
        """Some rows of a streamed array of the buffer `name`."""
        self._progress()
        return read(start, stop)

    def release(self, buffer: contextlib.ExitStack) -> None:
        """Lets a buffer take rows again."""
        buffer.close()

    def leave_out(self, part: LeftOut, reason: str) -> None:
        if part not in self.left_out:
            self.left_out.append(part)
            logger.warning("could not save %s: %s", part.name, reason)


class _LastReader(_Reader):
    """Leaves out whatever raises or takes too long."""

    def __init__(self, progress: Callable[[], None], cut_off: Collection[str]) -> None:
        super().__init__(progress)
        self._cut_off = cut_off
        self._timed_out = False

    def get(self, part: LeftOut, read: Callable[[], T], *, users: bool = False) -> T | None:
        if part.name in self._cut_off:
            self.leave_out(part, "it was cut off in the middle of a call")
            return None
        try:
            if users:
                return within_on_this_thread(IMPATIENT_TIMEOUT_S if self._timed_out else USERS_TIMEOUT_S, read)
            return within(EXPORT_TIMEOUT_S if part.group == "policies" else OWN_TIMEOUT_S, read)
        except (Exception, SystemExit) as error:
            self._timed_out |= isinstance(error, DeadlineError)
            self.leave_out(part, _reason(error))
            return None
        finally:
            self._progress()

    def block(self, name: str, read: Callable[[int, int], Array], start: int, stop: int) -> Array:
        self._progress()
        try:
            return within(OWN_TIMEOUT_S, functools.partial(read, start, stop))
        except ReplacedError:
            raise
        except Exception as error:
            self.leave_out(LeftOut("resources", name), _reason(error))
            raise _CutOffError from error

    def release(self, buffer: contextlib.ExitStack) -> None:
        with contextlib.suppress(Exception):  # What was read stands.
            within(ACTOR_TIMEOUT_S, buffer.close)


class Saver:
    """Writes one run's checkpoints."""

    def __init__(self, run: Run, monitor: Monitor, options: RunOptions, settings: Settings | None) -> None:
        self._run, self._monitor, self._options, self._settings = run, monitor, options, settings
        self._exporter = PolicyExporter(run.resources)
        self._buffers = {name: one for name, one in run.resources.items() if isinstance(one, ReplayBuffer)}
        self._writing = threading.Lock()
        self._under_way: list[int] = []
        self._progress_at = 0.0

    @property
    def idle_s(self) -> float | None:
        """The seconds since a save last made progress, or None while none is under way."""
        return time.monotonic() - self._progress_at if self._under_way else None

    def save(self, folder: RunFolder, *, drain: bool) -> pathlib.Path:
        """Without `drain`, no item beyond the current one is trained on first."""
        with self._in_progress(), self._drained(drain=drain):
            return self._save(folder, _Reader(self._progress), {})

    def save_last(self, folder: RunFolder, *, finish_item: bool, cut_off: Collection[str]) -> pathlib.Path:
        """Saves what can be had, and warns of the rest. Any thread may call it, while others hang."""
        with self._in_progress(), contextlib.ExitStack() as stack:
            if finish_item:
                try:
                    stack.enter_context(self._drained(drain=False))
                except Exception as error:
                    logger.warning("the item under way was not finished before the save: %s", _reason(error))
            lost = {name: stack.enter_context(one.giving_up(ACTOR_TIMEOUT_S)) for name, one in self._buffers.items()}
            return self._save(folder, _LastReader(self._progress, cut_off), lost)

    def _save(self, folder: RunFolder, reader: _Reader, lost: Mapping[str, Mapping[int, str]]) -> pathlib.Path:
        """`lost` fills, for each buffer, with the shards that were given up and why."""
        run = self._run
        resources = {name: one for name, one in run.resources.items() if name not in self._buffers}
        state = {
            "resources": _states(reader, "resources", resources),
            "stages": _states(reader, "stages", stages_of(run)),
            "counters": dict(run.telemetry.counters),
            "monitor": self._monitor.get_state(),
        }
        exported, part = None, LeftOut("policies", "the exported policies")
        if any(one.weights for one in reader.left_out):  # The export would only wait for them again.
            reader.leave_out(part, "their weights were not saved")
        else:
            exported = reader.get(part, self._exporter.export)
        policies, files = exported or ({}, {})
        with self._turn_to_write():
            while True:  # Each round that is cut off has one shard or buffer less to read.
                with contextlib.suppress(ReplacedError, _CutOffError), contextlib.ExitStack() as stack:
                    replay = self._replay_states(reader, lost, stack)
                    whole = state | {"resources": state["resources"] | replay}
                    summary = self._summary(folder, reader.left_out) | {"policies": policies}
                    checkpoint = write_checkpoint(folder.checkpoints.next_path(), whole, summary, files, self._progress)
                    break
            folder.checkpoints.prune(self._options.keep_checkpoints)
        return checkpoint.path

    def _replay_states(
        self, reader: _Reader, lost: Mapping[str, Mapping[int, str]], stack: contextlib.ExitStack
    ) -> dict[str, Entry]:
        """The buffers' entries, whose large arrays can be read until `stack` closes."""
        entries = {}
        for name, buffer in self._buffers.items():
            part, state = LeftOut("resources", name), None
            if self._options.checkpoint_replay and part not in reader.left_out:
                stack.callback(reader.release, own := contextlib.ExitStack())
                read = functools.partial(_buffer_state, name, buffer, own)
                state = reader.get(part, read, users=type(buffer).get_state is not ReplayBuffer.get_state)
            reasons = dict(lost.get(name, {}))
            if state is not None and len(reasons) == buffer.count:
                reader.leave_out(part, "; ".join(reasons.values()))
            elif state is not None:
                entries[name] = entry_of(buffer, map_streamed(functools.partial(_read_by, reader, name), state))
            for index, reason in reasons.items():
                # A learner actor's newest updates are missed even where its rows were not to be saved.
                if part not in reader.left_out or buffer.homes() is not None:
                    reader.leave_out(LeftOut("actors", f"what only {name}[{index}] held"), reason)
        return entries

    def _summary(self, folder: RunFolder, left_out: list[LeftOut]) -> dict[str, object]:
        monitor = self._monitor
        unusable = any(part.group == "policies" for part in left_out)
        return {
            **{name: monitor.count(name) for name in ("env_steps", "updates")},
            "elapsed_s": monitor.elapsed_s,
            "score": None if unusable else monitor.score(),  # So that it cannot take the best one's place.
            "reports": folder.metrics.count,
            "settings": self._settings,
            "left_out": [part._asdict() for part in left_out],
        }

    def _drained(self, *, drain: bool) -> contextlib.AbstractContextManager[None]:
        threads = len(self._run.assembly.dispatcher.loops) > 1  # Only draining brings those to rest.
        return self._run.drained(DRAIN_TIMEOUT_S if drain or threads else 0.0)

    @contextlib.contextmanager
    def _turn_to_write(self) -> Iterator[None]:
        """Waits for another thread's save, as long as that makes progress."""
        held = False
        while not held and time.monotonic() - self._progress_at < OWN_TIMEOUT_S:
            held = self._writing.acquire(timeout=1.0)
        try:
            yield
        finally:
            if held:
                self._writing.release()

    @contextlib.contextmanager
    def _in_progress(self) -> Iterator[None]:
        self._progress()
        self._under_way.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self._under_way.remove(thread)

    def _progress(self) -> None:
        self._progress_at = time.monotonic()


def _states(reader: _Reader, group: str, holders: Mapping[str, Holder]) -> dict[str, Entry]:
    entries = {}
    for name, holder in holders.items():
        weights = isinstance(holder, Resource) and holder.holds_weights is True  # A user's class may have the name.
        part, read = LeftOut(group, name, weights), functools.partial(state_of, name, holder)
        if (state := reader.get(part, read, users=is_users_object(holder))) is not None:
            entries[name] = entry_of(holder, state)
    return entries


def _buffer_state(name: str, buffer: ReplayBuffer, stack: contextlib.ExitStack) -> State:
    if (type(buffer).get_state, type(buffer).set_state) != (ReplayBuffer.get_state, ReplayBuffer.set_state):
        return state_of(name, buffer)  # A subclass's own methods expect whole arrays.
    return checked(name, stack.enter_context(buffer.streamed_state()))


def _read_by(reader: _Reader, name: str, array: StreamedArray) -> StreamedArray:
    return dataclasses.replace(array, read=functools.partial(reader.block, name, array.read))


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, FlowrlError) else describe(error)
