"""Reads `metrics.jsonl` in blocks, because a resume would wait many seconds for a long run's reports one by one."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_LINES = 500
REQUIRED = ("elapsed_s", "env_steps", "updates")
"""Every report has these, and none is negative or as large as `_LIMIT`."""
_LIMIT = 2**62


class ReportBlock(NamedTuple):
    """Consecutive reports that have the same names.

    Attributes:
        rows: Each report's figures as text, with commas between them, and nothing for a null.
        values: The same as numbers, of shape (reports, names), with NaN for a null.
    """

    names: tuple[str, ...]
    rows: list[bytes]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, reports: Sequence[Mapping[str, float | None]]) -> ReportBlock:
        rows = [",".join("" if value is None else str(value) for value in one.values()).encode() for one in reports]
        return cls(tuple(reports[0]), rows, np.array([list(one.values()) for one in reports], np.float64))

    def column(self, name: str) -> NDArray[np.float64]:
        return self.values[:, self.names.index(name)]


def read_line(line: bytes) -> dict[str, float | None] | None:
    """The figures in one line, or None if it is damaged or still being written."""
    try:
        report = json.loads(line)
        figures = {name: value for name, value in report.items() if isinstance(value, int | float | None)}
        np.array(list(figures.values()), np.float64)  # JSON has whole numbers that no float can hold.
        return figures if all(0 <= report[name] < _LIMIT for name in REQUIRED) else None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def read_blocks(lines: Iterable[bytes]) -> Iterator[ReportBlock]:
    """The reports in these lines, without those that are damaged."""
    names: list[bytes] = []
    alike: list[bytes] = []
    figures: list[bytes] = []
    for line in lines:
        parts = line.split(b'"')  # Names and figures lie between the quotes, in turn.
        if parts[1::2] != names or len(alike) == BLOCK_LINES:
            yield from _read_alike(alike, figures)
            names, alike, figures = parts[1::2], [], []
        alike.append(line)
        figures.append(b"".join(parts[::2]))
    yield from _read_alike(alike, figures)


def _read_alike(lines: Sequence[bytes], figures: Sequence[bytes]) -> list[ReportBlock]:
    """Reads lines with equal names. Each of `figures` is a line without its names, such as `{: 1.5, : null}`."""
    if len(lines) > 1 and (first := read_line(lines[0])) and (block := _read_at_once(tuple(first), figures)):
        return [block]
    return [ReportBlock.of(list(same)) for _, same in itertools.groupby(filter(None, map(read_line, lines)), tuple)]


def _read_at_once(names: tuple[str, ...], figures: Sequence[bytes]) -> ReportBlock | None:
    """Returns None unless the lines are spelled as flowrl writes them."""
    text = b"\n".join([line[3:-2] for line in figures if line[:3] == b"{: " and line[-2:] == b"}\n"])
    text = text.replace(b", : ", b",")
    if not text or text.translate(None, b"0123456789+-.e,nul\n"):
        return None
    try:
        values = np.loadtxt(text.replace(b"null", b"nan").decode().split("\n"), delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None
    if values.shape != (len(figures), len(names)):
        return None
    block = ReportBlock(names, text.replace(b"null", b"").split(b"\n"), values)
    return block if all(((column >= 0) & (column < _LIMIT)).all() for column in map(block.column, REQUIRED)) else None
