"""One checkpoint on disk: a JSON manifest, arrays in Orbax's format, and an exported file for each policy."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import pathlib
import shutil
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from flowrl.errors import FlowrlError
from flowrl.runs import state as codec
from flowrl.runs.files import sync
from flowrl.runs.formats import refuse_newer

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
DRAFT_PREFIX = ".draft-"


class DamagedCheckpointError(FlowrlError):
    """A checkpoint's files are missing, or are not as they were written."""


class SaveError(FlowrlError):
    """A checkpoint could not be written. Earlier ones are untouched."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest has been read."""

    path: pathlib.Path
    manifest: Mapping[str, Any]

    @classmethod
    def open(cls, path: pathlib.Path) -> Checkpoint:
        """Reads and checks the manifest alone."""
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            version, recorded = int(manifest["format_version"]), manifest.pop("crc32", None)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"{path} is damaged: its manifest cannot be read ({error})") from None
        refuse_newer(path, version, FORMAT_VERSION)
        if recorded != _manifest_crc(manifest):
            raise DamagedCheckpointError(f"{path} is damaged: its manifest has changed")
        return cls(path, manifest)

    @property
    def summary(self) -> Mapping[str, Any]:
        """What can be known without loading it: counters, the score, the policies and their envs."""
        summary: Mapping[str, Any] = self.manifest["summary"]
        return summary

    def verify(self) -> None:
        """Compares every file with its checksum."""
        for name, recorded in self.manifest["files"].items():
            if not (self.path / name).is_file() or _file_crc(self.path / name) != recorded:
                raise DamagedCheckpointError(f"{self.path} is damaged: {name} is missing or has changed")

    def arrays(self) -> list[NDArray[Any]]:
        """The arrays that the manifest's state refers to by their indices."""
        if not (count := self.manifest["arrays"]):
            return []
        with _orbax() as orbax:
            restored = orbax.restore((self.path / "arrays").resolve())
        return [restored[str(index)] for index in range(count)]

    def load(self) -> Any:
        """The saved state."""
        return codec.decode(self.manifest["state"], self.arrays())


def write_checkpoint(
    path: pathlib.Path, state: Any, summary: Mapping[str, Any], files: Mapping[str, bytes]
) -> Checkpoint:
    """Writes everything beside `path`, and renames it into place once it is on the disk."""
    arrays: list[NDArray[Any]] = []
    encoded = codec.encode(state, arrays)
    draft = path.with_name(DRAFT_PREFIX + path.name)
    try:
        draft.mkdir(parents=True)
        for name, data in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(data)
        if arrays:
            with _orbax() as orbax:
                orbax.save((draft / "arrays").resolve(), {str(index): array for index, array in enumerate(arrays)})
            for marker in draft.glob("arrays/commit_success.txt"):
                marker.write_bytes(b"")  # It names the run's path, and users hand checkpoints to others.
        written = sorted(file for file in draft.rglob("*") if file.is_file())
        manifest = {
            "format_version": FORMAT_VERSION,
            "summary": summary,
            "files": {file.relative_to(draft).as_posix(): _file_crc(file) for file in written},
            "arrays": len(arrays),
            "state": encoded,
        }
        (draft / MANIFEST).write_text(json.dumps({**manifest, "crc32": _manifest_crc(manifest)}), encoding="utf-8")
        for entry in (*draft.rglob("*"), draft):
            sync(entry)
        draft.rename(path)
        sync(path.parent)
    except (OSError, ValueError) as error:  # Orbax's storage layer reports a full disk as a ValueError.
        reason = getattr(error, "strerror", None) or str(error).partition(" [")[0]
        raise SaveError(f"could not write the checkpoint {path}: {reason}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Checkpoint(path, manifest)


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    configured = bool(logging.root.handlers)
    # It takes a second to load, which only runs that save should pay.
    import orbax.checkpoint  # type: ignore[import-untyped,unused-ignore]

    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # It also logs, at length, the errors that it raises.
    try:
        with orbax.checkpoint.PyTreeCheckpointer() as checkpointer:
            yield checkpointer
    finally:
        logger.setLevel(level)
        if not configured:  # absl calls basicConfig, which would print warnings twice and make the user's call idle.
            logging.root.handlers.clear()


def _manifest_crc(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _file_crc(path: pathlib.Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
