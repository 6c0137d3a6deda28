"""A run's reports on disk: `metrics.jsonl`, and its copies for spreadsheets and TensorBoard.

A metric that first appears late gets a new column in `metrics.csv`. In a large table that may be delayed, at most until
the run ends. A column's name that begins with `=`, `+`, `-`, `@`, `'` or white space gets a `'` before it, so that no
spreadsheet takes it for a formula.
"""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import json
import logging
import operator
import os
import pathlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from flowrl.runs.files import append_whole, write_atomically
from flowrl.runs.reporting.report_blocks import ReportBlock, read_blocks, read_line
from flowrl.runs.reporting.tensorboard import PATTERN, EventFile

logger = logging.getLogger("flowrl")

METRICS, SET_ASIDE, CSV = "metrics.jsonl", "metrics.set-aside.jsonl", "metrics.csv"
CSV_SET_ASIDE = "metrics.set-aside.csv"
SMALL_CSV_BYTES = 100_000
"""A new column means writing the whole table again. Above this size, that gets a hundredth of the time at most."""


class MetricsFiles:
    """`metrics.jsonl` is the record. The other two are made from it again at each start, so they always agree.

    Attributes:
        count: The lines in it.
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self.count = 0
        self._folder = folder
        self._events = EventFile(folder)
        self._table = _Table(folder)

    def begin(self, keep: int, elapsed_s: float) -> None:
        """Sets aside all but the first `keep` reports, which lead up to `elapsed_s`."""
        blocks, rewound = self._keep(keep)
        table, events = _read_if_possible(self._folder / CSV), self._events.earlier_sizes()
        if lost := keep - sum(len(block.rows) for block in blocks):
            self._tell_of_loss(lost, keep, table)
        made = self._table.begin(blocks)
        self._events.begin(blocks, elapsed_s)
        if blocks and not lost and (table or events):  # A folder that was handed on without its copies has neither.
            if not table or (made != table and not rewound):
                logger.warning(
                    "%s was missing or did not agree with %s, and was made again", self._folder / CSV, METRICS
                )
            if not any(events):
                logger.warning("%s was missing or empty, and was made again from %s", self._folder / PATTERN, METRICS)

    def append(self, report: Mapping[str, float | None]) -> None:
        append_whole(self._folder / METRICS, json.dumps(report).encode() + b"\n")
        self.count += 1
        block = ReportBlock.of([report])
        self._table.append(block)
        self._events.append(block)

    def flush(self) -> None:
        """Adds the columns that a large table still lacks."""
        self._table.flush()

    def _keep(self, keep: int) -> tuple[list[ReportBlock], bool]:
        """Cuts the record off after `keep` lines. Returns the reports in those, and whether there were more."""
        path, self.count = self._folder / METRICS, 0
        if not path.exists():
            return [], False
        with path.open("r+b") as file:
            blocks = list(read_blocks(self._counted(itertools.islice(file, keep))))
            size = file.tell()
            if later := file.read():
                append_whole(self._folder / SET_ASIDE, later.removesuffix(b"\n") + b"\n")
                file.truncate(size)
            elif size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.write(b"\n")  # An editor has dropped it, and the next report must have a line of its own.
        return blocks, bool(later)

    def _counted(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        for line in lines:
            self.count += 1
            yield line

    def _tell_of_loss(self, lost: int, keep: int, table: bytes) -> None:
        kept = ""
        if table:  # It may now be the only copy of those reports.
            append_whole(self._folder / CSV_SET_ASIDE, table)
            kept = f", and {CSV} as it was is in {CSV_SET_ASIDE}"
        problem = f"{lost} of the {keep} reports up to the checkpoint are missing or damaged"
        logger.warning("%s: %s; the run goes on without them%s", self._folder / METRICS, problem, kept)


def read_reports(folder: pathlib.Path) -> Iterator[dict[str, float | None]]:
    """A run's reports, oldest first, without a line that is still being written. Damaged lines get a warning."""
    damaged = []
    with contextlib.suppress(FileNotFoundError), (folder / METRICS).open("rb") as file:
        for number, line in enumerate(file, 1):
            if (report := read_line(line)) is not None:
                yield report
            elif line.endswith(b"\n") and line.strip():
                damaged.append(number)
    if damaged:
        logger.warning("%s: left out %d damaged line(s), from line %d on", folder / METRICS, len(damaged), damaged[0])


class _Table:
    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        self._names: dict[str, None] = {}
        self._header: tuple[str, ...] = ()
        self._rewrite_at = 0.0

    def begin(self, blocks: Sequence[ReportBlock]) -> bytes:
        """Writes the table of these reports, and returns it."""
        (self._folder / CSV).unlink(missing_ok=True)
        self._names = dict.fromkeys(name for block in blocks for name in block.names)
        return self._write(blocks) if blocks else b""

    def append(self, block: ReportBlock) -> None:
        self._names |= dict.fromkeys(block.names)
        if len(self._names) > len(self._header) and time.monotonic() >= self._rewrite_at:
            self.flush()
        else:
            append_whole(self._folder / CSV, _rows(block, self._header))

    def flush(self) -> None:
        if len(self._names) > len(self._header):
            with (self._folder / METRICS).open("rb") as file:
                self._write(read_blocks(file))

    def _write(self, blocks: Iterable[ReportBlock]) -> bytes:
        started, header = time.monotonic(), tuple(self._names)
        table = b"".join([_header_row(header), *(_rows(block, header) for block in blocks)])
        write_atomically(self._folder / CSV, table, durable=False)
        self._header = header
        if len(table) > SMALL_CSV_BYTES:
            self._rewrite_at = started + 100 * (time.monotonic() - started)
        return table


def _rows(block: ReportBlock, header: tuple[str, ...]) -> bytes:
    if block.names == header:
        return b"\n".join([*block.rows, b""])
    places = {name: place for place, name in enumerate(block.names)}
    pick = operator.itemgetter(*(places.get(name, -1) for name in header))  # The last cell is the empty one.
    return b"".join([b",".join(pick((row + b",").split(b","))) + b"\n" for row in block.rows])


def _header_row(names: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(map(_as_text, names))
    return line.getvalue().encode(errors="backslashreplace")


def _as_text(name: str) -> str:
    """A spreadsheet would take `=1+1` for a formula. Names that begin with the mark get it too, to stay apart."""
    return f"'{name}" if name[:1] in "=+-@'" or name[0].isspace() else name


def _read_if_possible(path: pathlib.Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
