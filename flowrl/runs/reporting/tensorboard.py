"""A run's reports as a TensorBoard event file.

The few fields are encoded here because the libraries that write them take half a second to import, which every
run would pay. The numbers are those of TensorBoard's `event.proto` and `summary.proto`.
"""

from __future__ import annotations

import itertools
import pathlib
import struct
import time
from collections.abc import Iterable, Iterator, Sequence

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from flowrl.runs.files import append_whole
from flowrl.runs.reporting.report_blocks import ReportBlock

PATTERN = "events.out.tfevents.*.flowrl"
_FLOAT32_MAX = 3.4e38
_STEP_BYTES = 9
"""A step's varint is padded to this size, so that reports with equal names have records of one layout."""
_HEAD_BYTES = 1 + 8 + 1 + _STEP_BYTES


class EventFile:
    """Each start of a run makes a new event file, with the reports that are kept, and empties the last one."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        self._path = folder / PATTERN.replace("*", f"{time.time():.6f}")

    def earlier_sizes(self) -> list[int]:
        """The bytes in each event file of an earlier start."""
        return [path.stat().st_size for path in self._folder.glob(PATTERN)]

    def begin(self, blocks: Iterable[ReportBlock], elapsed_s: float) -> None:
        """Writes the earlier reports, dated as if the run had never stopped and were now at `elapsed_s`."""
        for stale in self._folder.glob(PATTERN):
            if stale.stat().st_size:
                stale.write_bytes(b"")  # A TensorBoard that is reading it would never get past its deletion.
            else:
                stale.unlink()
        started_at = time.time() - elapsed_s
        with self._path.open("wb") as file:
            # The second is a session's start: it makes a TensorBoard that is already watching drop what it has read.
            for content in (_nested(3, b"brain.Event:2"), _nested(7, b"\x08\x01")):
                file.write(_records(_events(np.array([started_at]), np.zeros(1), content)))
            for block in blocks:
                file.writelines(_scalars(block, started_at + block.column("elapsed_s")))

    def append(self, block: ReportBlock) -> None:
        append_whole(self._path, b"".join(_scalars(block, np.full(len(block.rows), time.time()))))


def _scalars(block: ReportBlock, wall_times: NDArray[np.float64]) -> Iterator[bytes]:
    """One record for each report, without the figures that are null or too large."""
    steps = np.where(block.column("env_steps") > 0, block.column("env_steps"), block.column("updates"))
    known = np.abs(block.values) < _FLOAT32_MAX
    changes = np.flatnonzero((known[1:] != known[:-1]).any(axis=1)) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(known)]):
        content, places = _summary(list(itertools.compress(block.names, known[start])))
        events = _events(wall_times[start:stop], steps[start:stop], content)
        events[:, _HEAD_BYTES + places] = _as_bytes(block.values[start:stop, known[start]], "<f4")
        yield _records(events)


def _summary(names: Sequence[str]) -> tuple[bytes, NDArray[np.int64]]:
    """A summary with a zero for each name, and the places of those zeros' bytes."""
    values = [_nested(1, _nested(1, name.encode(errors="backslashreplace")) + b"\x15" + bytes(4)) for name in names]
    content, ends = _nested(5, b"".join(values)), np.cumsum(list(map(len, values)))
    return content, (len(content) - ends[-1] + ends[:, None] + np.arange(-4, 0)).ravel()


def _events(wall_times: NDArray[np.float64], steps: NDArray[np.float64], content: bytes) -> NDArray[np.uint8]:
    """One row of bytes for each event."""
    step = b"\x80" * (_STEP_BYTES - 1) + b"\x00"
    events = np.tile(np.frombuffer(b"\x09" + bytes(8) + b"\x10" + step + content, np.uint8), (len(steps), 1))
    events[:, 1:9] = _as_bytes(wall_times, "<f8")
    events[:, 10:_HEAD_BYTES] |= (steps.astype(np.int64)[:, None] >> 7 * np.arange(_STEP_BYTES) & 0x7F).astype(np.uint8)
    return events


def _records(events: NDArray[np.uint8]) -> bytes:
    length = np.frombuffer(struct.pack("<Q", events.shape[1]), np.uint8)[None]
    head = np.hstack([length, _checksums(length)]).repeat(len(events), axis=0)
    return np.hstack([head, events, _checksums(events)]).tobytes()


def _checksums(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    crc = np.array([google_crc32c.value(row.tobytes()) for row in rows], np.uint32)
    return _as_bytes((crc >> 15 | crc << 17) + np.uint32(0xA282EAD8), "<u4")


def _as_bytes(rows: NDArray[np.float64] | NDArray[np.uint32], dtype: str) -> NDArray[np.uint8]:
    return np.ascontiguousarray(rows, dtype).view(np.uint8).reshape(len(rows), -1)


def _nested(field: int, content: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    groups.append(number)
    return bytes(groups)
