"""Writes a run's timeline to a file that Perfetto opens."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import pathlib
import threading
import time
from collections.abc import Iterable
from typing import BinaryIO, Self

from flowrl.dataflow.timing import Span
from flowrl.errors import ConfigError, check_count

logger = logging.getLogger("flowrl")

MAX_BYTES = 256 * 2**20
"""The default cap on a trace's size: about three million spans."""

_HEADER = b'[{"ph":"M","pid":1,"name":"process_name","args":{"name":"flowrl"}}'
_FOOTER = b"\n]\n"


class TraceFile:
    """A timeline in the Trace Event format, with one track for each thread and actor.

    Inside a `with` block, pass it to a run as `trace`. Spans go to the file as they come, and the format needs
    no closing bracket, so the trace of a run that was killed opens too. When the file is full or cannot be
    written, the trace ends with a warning and the run goes on.

    Args:
        path: A new file, or an earlier trace to replace. Any other file is refused.
        max_bytes: The file never grows past this.
    """

    def __init__(self, path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"trace must be a file's path, such as 'trace.json', not {path!r}")
        self.path = pathlib.Path(path)
        self.max_bytes = check_count("TraceFile", "max_bytes", max_bytes, minimum=len(_HEADER + _FOOTER))
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        self._origin: float | None = None

    def __enter__(self) -> Self:
        try:
            foreign = self.path.exists() and not _is_replaceable(self.path)
            self._file = None if foreign else self.path.open("wb")
        except (OSError, ValueError) as error:
            reason = "its folder does not exist" if isinstance(error, FileNotFoundError) else error
            raise ConfigError(f"cannot write the trace {self.path}: {reason}; choose another path") from None
        if foreign:
            raise ConfigError(f"cannot write the trace {self.path}: it exists and is not a trace; choose another path")
        self._origin = time.time()
        self._size = 0
        self._tracks: dict[str, int] = {}
        self._latest: dict[str, tuple[int, int]] = {}
        self._write(_HEADER)
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._finish()

    def __call__(self, track: str, spans: Iterable[Span]) -> None:
        """Adds spans, in wall-clock time, to the named track. Any thread may call it."""
        with self._lock:
            if self._origin is None:
                raise ConfigError(f"the trace {self.path} is not open; use it in a with block")
            if self._file is None:
                return
            events = []
            if (tid := self._tracks.get(track)) is None:
                tid = self._tracks[track] = len(self._tracks) + 2  # Viewers call the one with the pid "main".
                events.append(f'"ph":"M","name":"thread_name","args":{{"name":{json.dumps(track)}}}')
            for name, started, took_s in spans:
                start_ns, end_ns = self._place(track, started - self._origin, took_s)
                times = f'"ts":{start_ns / 1e3:.3f},"dur":{(end_ns - start_ns) / 1e3:.3f}'
                events.append(f'"ph":"X","name":{json.dumps(name)},{times}')
            self._write("".join(f',\n{{"pid":1,"tid":{tid},{event}}}' for event in events).encode())

    def _place(self, track: str, start_s: float, took_s: float) -> tuple[int, int]:
        """Clock jitter can make a span overlap the one before it, which viewers do not accept on one track."""
        start_ns = max(0, round(start_s * 1e9))
        end_ns = start_ns + round(took_s * 1e9)
        previous_start_ns, previous_end_ns = self._latest.get(track, (0, 0))
        if start_ns < previous_end_ns and end_ns >= previous_start_ns:
            start_ns, end_ns = previous_end_ns, max(end_ns, previous_end_ns)
        self._latest[track] = start_ns, end_ns
        return start_ns, end_ns

    def _write(self, data: bytes) -> None:
        assert self._file is not None
        problem = None
        if self._size + len(data) + len(_FOOTER) > self.max_bytes:
            problem = f"it has reached its cap of {self.max_bytes:,} bytes"
        else:
            try:
                self._size += self._file.write(data)
                self._file.flush()
            except OSError as error:
                problem = str(error)
        if problem is not None:
            logger.warning("the trace %s ends here, and the run goes on: %s", self.path, problem)
            self._finish()

    def _finish(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError), file:  # The trace is readable without its end.
                file.write(_FOOTER)


def _is_replaceable(path: pathlib.Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) in (b"", _HEADER)
