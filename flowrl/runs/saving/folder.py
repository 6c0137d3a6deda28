"""A run's folder: what the run is, its reports, and the lock that keeps a second run out.

A resume treats missing or damaged files as follows. A file that it cannot replace, such as a folder in the place of
`metrics.csv`, stops it with an error that names the file.

- A missing `run.json` is written again, and a damaged one stays as it is. A resume under other versions of the packages
  adds those to the file's `resumed_with`.
- Settings that `config.json` lacks come from the newest checkpoint. If that has none, the user must name the plan, and
  settings that are not given take their defaults. A file that cannot be parsed is refused.
- If `metrics.jsonl` has lost reports, the run goes on without them, and `metrics.csv` as it was is kept in
  `metrics.set-aside.csv`.
- `metrics.csv` and the event files are made again from `metrics.jsonl` at every start, which does not count as
  `elapsed_s`.
- Nothing reads the content of `profile.json` or `.lock`, so they are written anew without a message.
- With no checkpoint, the run says that it starts afresh, and moves its reports to `metrics.set-aside.jsonl`.
"""

from __future__ import annotations

import contextlib
import errno
import importlib.metadata
import itertools
import json
import logging
import os
import pathlib
import platform
import sys
from collections.abc import Iterator, Mapping

import filelock

from flowrl.errors import ConfigError
from flowrl.runs.config import file as config_file
from flowrl.runs.config.scalars import Settings
from flowrl.runs.files import write_atomically
from flowrl.runs.formats import refuse_newer
from flowrl.runs.reporting.metrics import SET_ASIDE, MetricsFiles
from flowrl.runs.saving.checkpoint import MANIFEST
from flowrl.runs.saving.checkpoints import Checkpoints

logger = logging.getLogger("flowrl")

FORMAT_VERSION = 1
PACKAGES = ("flowrl", "jax", "jaxlib", "flax", "optax", "gymnasium", "numpy", "ray")
ENV_PACKAGES = ("ale_py", "Box2D", "envpool", "mujoco", "pettingzoo")
"""Their versions are recorded if the run has loaded them."""
RUN, CONFIG, LOCK = "run.json", "config.json", ".lock"
HARMLESS = (LOCK, f".{RUN}.draft", "lost+found", "*.log", "*.out", "*.err")
"""What a new run's folder may already hold. A shell or a scheduler opens the job's log before the job starts."""
_DAMAGE = (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError)
"""What reading a JSON file and picking from it raises, once the file is no longer as it was written."""


class RunFolder:
    """Making one claims the folder. Until `begin()`, nothing in it changes, and `release()` leaves no trace."""

    def __init__(self, path: pathlib.Path, *, resume: bool) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path)
        self._created = not path.exists()
        self._unwritable: set[str] = set()
        self._held_run = False
        self.metrics = MetricsFiles(path)
        if not self._created and not path.is_dir():
            raise ConfigError(f"the run folder {path} is a file; choose another")
        self._lock = filelock.FileLock(path / LOCK, timeout=0, thread_local=False)
        try:
            self._check_content(resume=resume)
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot write to the run folder {path}: {self._explain(error)}") from None
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ConfigError(f"another run is writing to {path}; stop it, or choose another folder") from None
        except OSError as error:
            raise ConfigError(f"cannot write to the run folder {path}: {LOCK}: {error.strerror}") from None

    def begin(self, facts: Mapping[str, object], settings: Settings | None, *, reports: int, elapsed_s: float) -> None:
        """Records what the run is, and sets aside all but the first `reports` reports, which lead to `elapsed_s`."""
        try:
            self._write_run(facts)
            if settings is not None:
                self._write_config({"format_version": config_file.FORMAT_VERSION, **settings})
            self.metrics.begin(reports, elapsed_s)
        except OSError as error:
            raise ConfigError(f"cannot write to the run folder {self.path}: {self._explain(error)}") from None
        if self._held_run and not self.checkpoints.paths():
            earlier = f"; its earlier reports are in {SET_ASIDE}" if (self.path / SET_ASIDE).exists() else ""
            logger.warning("there is no checkpoint in %s, so the run starts afresh%s", self.checkpoints.folder, earlier)

    def append(self, report: Mapping[str, float | None]) -> None:
        with self._despite_full_disk():
            self.metrics.append(report)

    def write_profile(self, profile: Mapping[str, object]) -> None:
        with self._despite_full_disk():
            self._write("profile.json", {"format_version": FORMAT_VERSION, **profile})

    def release(self) -> None:
        with self._despite_full_disk():
            self.metrics.flush()
        self._lock.release()
        if not os.path.lexists(self.path / RUN):
            with contextlib.suppress(OSError):
                (self.path / LOCK).unlink(missing_ok=True)
                if self._created:
                    self.path.rmdir()

    def _check_content(self, *, resume: bool) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.listdir(self.checkpoints.folder)  # One that cannot be listed must not pass for an empty one.
        self._held_run = os.path.lexists(self.path / RUN) or any(self.checkpoints.folder.glob(f"*/{MANIFEST}"))
        if not self._held_run:
            if not all(any(map(entry.match, HARMLESS)) for entry in self.path.glob("*")):
                raise ConfigError(
                    f"{self.path} is not empty, and holds no run: it has neither {RUN} nor a checkpoint; "
                    "choose another folder"
                )
        elif not resume:
            raise ConfigError(f"{self.path} already holds a run; resume it, or choose another folder")
        else:
            version = FORMAT_VERSION
            with contextlib.suppress(*_DAMAGE):  # Nothing else in the file is needed.
                version = int(json.loads((self.path / RUN).read_bytes())["format_version"])
            refuse_newer(self.path / RUN, version, FORMAT_VERSION)

    def _write_run(self, facts: Mapping[str, object]) -> None:
        """A resume adds only its versions, and only if they have changed."""
        path, versions = self.path / RUN, _versions()
        if not path.exists():
            self._write(RUN, {"format_version": FORMAT_VERSION, **facts, "versions": versions})
            if self._held_run:
                logger.warning("%s was missing, and was written again with this start's seed and versions", path)
            return
        try:
            record = json.loads(path.read_bytes())
            int(record["format_version"])
            recorded = [record["versions"], *record.get("resumed_with", [])]
        except _DAMAGE:
            logger.warning("%s is damaged or cannot be read; it stays as it is, and the run goes on without it", path)
            return
        if versions != recorded[-1]:
            self._write(RUN, {**record, "resumed_with": [*recorded[1:], versions]})

    def _write_config(self, settings: Settings) -> None:
        """Keeps the settings that a resume replaces, as `config.1.json` and so on."""
        current = self.path / CONFIG
        if current.exists() and (before := current.read_bytes()) != _json(settings):
            names = (self.path / f"config.{number}.json" for number in itertools.count(1))
            write_atomically(next(name for name in names if not os.path.lexists(name)), before)
            self._warn_of_another_task(before, settings)
        self._write(CONFIG, settings)

    def _warn_of_another_task(self, before: bytes, settings: Settings) -> None:
        """It may be meant. But a job script that was copied with its folder also fits, and replaces checkpoints."""
        for key in ("plan", "env"):
            with contextlib.suppress(*_DAMAGE):
                if (old := json.loads(before)[key]) != (new := settings[key]):
                    logger.warning("the run in %s had the %s %s, and goes on with %s", self.path, key, old, new)

    def _write(self, name: str, content: Mapping[str, object]) -> None:
        write_atomically(self.path / name, _json(content))

    @contextlib.contextmanager
    def _despite_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if (problem := self._explain(error)) not in self._unwritable:
                logger.warning("cannot write reports to %s: %s; training goes on", self.path, problem)
            self._unwritable.add(problem)

    def _explain(self, error: OSError) -> str:
        """The cause, with the name of the file, unless the fault is the whole folder's or the disk's."""
        file = pathlib.Path(error.filename2 or error.filename or self.path)
        if file.parent != self.path or error.errno in (errno.ENOSPC, errno.EDQUOT):
            return str(error.strerror)
        return f"{file.name}: {error.strerror}"


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in (*PACKAGES, *filter(sys.modules.__contains__, ENV_PACKAGES)):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _json(content: Mapping[str, object]) -> bytes:
    return json.dumps(content, indent=2, default=str).encode() + b"\n"
