"""One checkpoint on disk: a JSON manifest, arrays in Orbax's format, and an exported file for each policy.

`manifest.json` has these keys:

- `summary`: the counters, the `score` that picks the best checkpoint, how many reports came before, each policy's file
  and env, the run's `settings`, and what a last save has `left_out`.
- `state`: `resources` and `stages` by name, `counters` and `monitor`. An object with the key `$` stands for what JSON
  lacks: `{"$": "array", "value": 7}` is array 7.
- `arrays` and `streamed`: how many arrays there are, and which of them are stored in small chunks, to be read a block
  at a time. The arrays are plain ones, without JAX types or shardings, under the keys "0", "1" and so on.
- `files` and `crc32`: the CRC-32 of every other file, and of the rest of the manifest.

Version 2 adds the following to version 1. Each appears only in a run that uses the feature.

- A policy in `summary` has `env_wrappers`, the wrappers' names, and `no_env` if the run has only a dataset.
- A learner's `params` and `target` have running statistics and the arrays of noisy layers, under their paths in the
  network.
- The workers have `worker_env_params`, the env parameters that single workers were given.
- Saved replay has `info_fields`, and with hindsight each row's `episode` and `next`.
- A `Gradients` item that a stage holds has `statistics`.
- There are states for the open episodes of `WholeEpisodes`, and for the counts of draws of a dataset and of
  `MixDataset`.

Of flowrl's code, stored files name only public classes and their fields, the built-in plans' settings, stages and
resources, and the paths of the built-in networks' arrays. `tests/runs/saved` holds small files of each format, and the
tests check that all of their content comes back.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import pathlib
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from flowrl.errors import ConfigError, FlowrlError
from flowrl.replay.streamed import StreamedArray
from flowrl.runs.files import sync
from flowrl.runs.formats import refuse_newer
from flowrl.runs.saving import state as codec
from flowrl.runs.saving.arrays import open_arrays, write_arrays
from flowrl.trees import Array, State

FORMAT_VERSION = 2
"""Version 2 only adds to version 1, but a reader that skipped its keys would, for one, evaluate without wrappers."""

MANIFEST = "manifest.json"
DRAFT_PREFIX = ".draft-"


class DamagedCheckpointError(ConfigError):
    """A checkpoint's files are missing, or are not as they were written."""


class SaveError(FlowrlError):
    """A checkpoint could not be written, as when the disk is full. Earlier checkpoints are untouched."""


class LeftOut(NamedTuple):
    """Something that a run's last save could not get.

    Attributes:
        group: `resources` or `stages` for a state, `actors` for what one actor held, or `policies` for the export.
        weights: Whether it holds a policy's weights or normalizers.
    """

    group: str
    name: str
    weights: bool = False


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest has been read."""

    path: pathlib.Path
    manifest: Mapping[str, State]

    @classmethod
    def open(cls, path: pathlib.Path) -> Checkpoint:
        """Reads and checks the manifest alone."""
        try:
            if not (path / MANIFEST).is_file():
                raise _damaged(path, MANIFEST, "is missing")
            manifest = json.loads((path / MANIFEST).read_bytes())
        except OSError as error:
            raise _damaged(path, MANIFEST, f"cannot be read ({error.strerror})") from None
        except DamagedCheckpointError:
            raise
        except (ValueError, RecursionError) as error:
            raise _damaged(path, MANIFEST, f"is not JSON ({error})") from None
        match manifest:
            case {"format_version": int(version)}:
                refuse_newer(path / MANIFEST, version, FORMAT_VERSION)
                if manifest.pop("crc32", None) != _manifest_crc(manifest):
                    raise _damaged(path, MANIFEST, "has changed")
        if not _well_formed(manifest):
            raise _damaged(path, MANIFEST, "is not a checkpoint's manifest")
        return cls(path, manifest)

    @property
    def summary(self) -> Mapping[str, State]:
        """What can be known without loading it: counters, the score, the policies and their envs."""
        summary: Mapping[str, State] = self.manifest["summary"]
        return summary

    @property
    def left_out(self) -> list[LeftOut]:
        return [LeftOut(one["group"], one["name"], one["weights"]) for one in self.summary.get("left_out", ())]

    def holds(self, part: LeftOut) -> bool:
        """Whether it has what another checkpoint left out."""
        if part.group == "policies":
            return bool(self.summary["policies"])
        return part.name in self.manifest["state"].get(part.group, ())

    def verify(self) -> None:
        """Compares every file with its checksum."""
        for name, recorded in self.manifest["files"].items():
            try:
                same = (self.path / name).is_file() and _file_crc(self.path / name) == recorded
            except OSError as error:
                raise _damaged(self.path, name, f"cannot be read ({error.strerror})") from None
            if not same:
                raise _damaged(self.path, name, "is missing or has changed")

    def arrays(self) -> list[Array]:
        """The arrays that the manifest's state refers to by their indices."""
        with self._open_arrays() as arrays:
            return [array.whole() if isinstance(array, StreamedArray) else array for array in arrays]

    def load(self) -> State:
        """The saved state."""
        return self._decode(list(self.arrays()))

    @contextlib.contextmanager
    def streamed(self) -> Iterator[State]:
        """The saved state, with replay's large arrays left on the disk. They can be read inside the block."""
        with self._open_arrays() as arrays:
            yield self._decode(arrays)

    @contextlib.contextmanager
    def _open_arrays(self) -> Iterator[list[codec.Stored]]:
        with contextlib.ExitStack() as stack:
            try:
                streamed = set(self.manifest.get("streamed", ()))
                arrays = stack.enter_context(open_arrays(self.path / "arrays", self.manifest["arrays"], streamed))
            except Exception as error:  # Orbax has no one error for files that it cannot read.
                raise _damaged(self.path, "arrays", f"cannot be read ({_brief(error)})") from error
            yield arrays

    def _decode(self, arrays: list[codec.Stored]) -> State:
        try:
            return codec.decode(self.manifest["state"], arrays)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise _damaged(self.path, MANIFEST, f"holds a state that cannot be read ({error!r})") from error


def write_checkpoint(
    path: pathlib.Path,
    state: State,
    summary: Mapping[str, object],
    files: Mapping[str, bytes],
    progress: Callable[[], None] = lambda: None,
) -> Checkpoint:
    """Writes everything beside `path`, and renames it into place once it is on the disk.

    It calls `progress` for each file that it has checked or flushed.
    """
    arrays: list[codec.Stored] = []
    encoded = codec.encode(state, arrays)
    draft = path.with_name(f"{DRAFT_PREFIX}{path.name}-{secrets.token_hex(4)}")  # A save that hangs keeps its own.
    try:
        draft.mkdir(parents=True)
        for name, data in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(data)
        if arrays:
            write_arrays(draft / "arrays", arrays)
        checksums = {}
        for file in sorted(file for file in draft.rglob("*") if file.is_file()):
            checksums[file.relative_to(draft).as_posix()] = _file_crc(file)
            progress()
        manifest = {
            "format_version": FORMAT_VERSION,
            "summary": json.loads(json.dumps(summary, default=str)),  # The checksum must be of what will be read.
            "files": checksums,
            "arrays": len(arrays),
            "streamed": [index for index, array in enumerate(arrays) if isinstance(array, StreamedArray)],
            "state": encoded,
        }
        (draft / MANIFEST).write_text(json.dumps({**manifest, "crc32": _manifest_crc(manifest)}), encoding="utf-8")
        for entry in (*draft.rglob("*"), draft):
            sync(entry)
            progress()
        draft.rename(path)
        sync(path.parent)
    except (OSError, ValueError) as error:  # Orbax's storage layer reports a full disk as a ValueError.
        raise SaveError(f"could not write the checkpoint {path}: {_brief(error)}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Checkpoint(path, manifest)


def _damaged(path: pathlib.Path, file: str, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged: {file} {problem}")


def _brief(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition(" [")[0].partition("\n")[0]


def _well_formed(manifest: object) -> bool:
    """Whether it has what is read without loading the state."""
    match manifest:
        case {
            "format_version": int(),
            "summary": {
                "env_steps": int() | float(),
                "updates": int() | float(),
                "elapsed_s": int() | float(),
                "score": int() | float() | None,
                "reports": int(),
                "policies": dict(policies),
            } as summary,
            "files": dict(files),
            "arrays": int(),
            "state": {"resources": dict(resources), "stages": dict(stages), "counters": dict(), "monitor": dict()},
        } if isinstance(left_out := summary.get("left_out", []), list):
            states = [entry for group in (resources, stages) if codec.TAG not in group for entry in group.values()]
            return (
                all(_has(entry, kind=str, uses=list, state=object) for entry in states)
                and all(_has(entry, group=str, name=str, weights=bool) for entry in left_out)
                and all(
                    _has(entry, file=str, env=object, env_kwargs=dict, env_params=dict) for entry in policies.values()
                )
                and all(entry["file"] in files for entry in policies.values())
            )
    return False


def _has(entry: object, **kinds: type) -> bool:
    return isinstance(entry, dict) and all(key in entry and isinstance(entry[key], kinds[key]) for key in kinds)


def _manifest_crc(manifest: Mapping[str, State]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _file_crc(path: pathlib.Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
