"""Writing files so that a kill, a power cut or a full disk leaves either the old or the new."""

from __future__ import annotations

import os
import pathlib


def write_atomically(path: pathlib.Path, data: bytes, *, durable: bool = True) -> None:
    """Replaces the file's content, all at once. Unless it is `durable`, a power cut may leave it empty."""
    draft = path.with_name(f".{path.name[:60]}.draft")  # A name has at most 255 bytes, and a character up to 4.
    try:
        draft.write_bytes(data)
        if durable:
            sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append_whole(path: pathlib.Path, data: bytes) -> None:
    """Appends all of the data or, if there is no room for it, none."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise


def sync(path: pathlib.Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
