"""A run's reports on disk: `metrics.jsonl`, and its copies for spreadsheets and TensorBoard."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import pathlib
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from flowrl.runs.files import append_whole, write_atomically
from flowrl.runs.tensorboard import EventFile

METRICS, SET_ASIDE, CSV = "metrics.jsonl", "metrics.set-aside.jsonl", "metrics.csv"
SMALL_CSV_BYTES = 100_000
"""A new column means writing the whole table again. Above this size, that gets a hundredth of the time at most."""


class MetricsFiles:
    """`metrics.jsonl` is the record. The other two are made from it again at each start, so they always agree.

    Attributes:
        count: The reports in it.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self.count = 0
        self._folder = folder
        self._events = EventFile(folder)
        self._table = _Table(folder)

    def begin(self, keep: int, elapsed_s: float) -> None:
        """Sets aside all but the first `keep` reports, which lead up to `elapsed_s`."""
        path = self._folder / METRICS
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        kept = [line for line in lines[:keep] if line.endswith(b"\n")]
        if later := b"".join(lines[len(kept) :]):
            append_whole(self._folder / SET_ASIDE, later.removesuffix(b"\n") + b"\n")
            write_atomically(path, b"".join(kept))
        self.count = len(kept)
        self._table.begin()
        self._events.begin(read_reports(self._folder), elapsed_s)

    def append(self, report: Mapping[str, Any]) -> None:
        append_whole(self._folder / METRICS, json.dumps(report).encode() + b"\n")
        self.count += 1
        self._table.append(report)
        self._events.append(report)

    def flush(self) -> None:
        """Adds the columns that a large table still lacks."""
        self._table.flush()


def read_reports(folder: pathlib.Path) -> Iterator[dict[str, Any]]:
    """A run's reports, oldest first, without any line that is damaged or still being written."""
    with contextlib.suppress(FileNotFoundError), (folder / METRICS).open("rb") as file:
        for line in file:
            try:
                report = json.loads(line)
            except ValueError:
                continue
            if isinstance(report, dict) and all(name in report for name in ("elapsed_s", "env_steps", "updates")):
                yield {name: value for name, value in report.items() if isinstance(value, int | float | None)}


class _Table:
    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        self._names: dict[str, None] = {}
        self._header: list[str] = []
        self._rewrite_at = 0.0

    def begin(self) -> None:
        self._names = dict.fromkeys(name for report in read_reports(self._folder) for name in report)
        (self._folder / CSV).unlink(missing_ok=True)
        self.flush()

    def append(self, report: Mapping[str, Any]) -> None:
        self._names |= dict.fromkeys(report)
        if len(self._names) > len(self._header) and time.monotonic() >= self._rewrite_at:
            self.flush()
        else:
            append_whole(self._folder / CSV, _row(map(report.get, self._header)))

    def flush(self) -> None:
        if len(self._names) == len(self._header):
            return
        started, header = time.monotonic(), list(self._names)
        rows = (_row(map(report.get, header)) for report in read_reports(self._folder))
        table = _row(map(_as_text, header), quoting=csv.QUOTE_ALL) + b"".join(rows)
        write_atomically(self._folder / CSV, table, durable=False)
        self._header = header
        if len(table) > SMALL_CSV_BYTES:
            self._rewrite_at = started + 100 * (time.monotonic() - started)


def _row(cells: Iterable[object], quoting: Any = csv.QUOTE_MINIMAL) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=quoting, lineterminator="\n").writerow(cells)
    return line.getvalue().encode(errors="backslashreplace")


def _as_text(name: str) -> str:
    """A spreadsheet would take `=1+1` for a formula. Names that begin with the mark get it too, to stay apart."""
    return f"'{name}" if name[:1] in "=+-@'" or name[0].isspace() else name
