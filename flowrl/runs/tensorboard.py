"""A run's reports as a TensorBoard event file.

The few fields are encoded here because the libraries that write them take half a second to import, which every
run would pay. The numbers are those of TensorBoard's `event.proto` and `summary.proto`.
"""

from __future__ import annotations

import pathlib
import struct
import time
from collections.abc import Iterable, Mapping
from typing import Any

import google_crc32c

from flowrl.runs.files import append_whole

PATTERN = "events.out.tfevents.*.flowrl"
_FLOAT32_MAX = 3.4e38


class EventFile:
    """Each start of a run makes a new event file, with the reports that are kept, and empties the last one."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        self._path = folder / PATTERN.replace("*", f"{time.time():.6f}")

    def begin(self, reports: Iterable[Mapping[str, Any]], elapsed_s: float) -> None:
        """Writes the earlier reports, dated as if the run had never stopped and were now at `elapsed_s`."""
        for stale in self._folder.glob(PATTERN):
            if stale.stat().st_size:
                stale.write_bytes(b"")  # A TensorBoard that is reading it would never get past its deletion.
            else:
                stale.unlink()
        started_at = time.time() - elapsed_s
        with self._path.open("wb") as file:
            file.write(_record(started_at, 0, _nested(3, b"brain.Event:2")))
            # A session's start: it makes a TensorBoard that is already watching drop what it has read.
            file.write(_record(started_at, 0, _nested(7, b"\x08\x01")))
            file.writelines(_scalars(started_at + report["elapsed_s"], report) for report in reports)

    def append(self, report: Mapping[str, Any]) -> None:
        append_whole(self._path, _scalars(time.time(), report))


def _scalars(wall_time: float, report: Mapping[str, Any]) -> bytes:
    values = (
        _nested(1, _nested(1, name.encode(errors="backslashreplace")) + b"\x15" + struct.pack("<f", value))
        for name, value in report.items()
        if value is not None and abs(value) < _FLOAT32_MAX
    )
    return _record(wall_time, int(report["env_steps"] or report["updates"]), _nested(5, b"".join(values)))


def _record(wall_time: float, step: int, content: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", wall_time) + b"\x10" + _varint(step) + content
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _nested(field: int, content: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    groups.append(number)
    return bytes(groups)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
