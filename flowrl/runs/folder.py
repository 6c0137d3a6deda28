"""A run's folder: what the run is, its reports, and the lock that keeps a second run out."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import logging
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import filelock

from flowrl.errors import ConfigError
from flowrl.runs import config_file
from flowrl.runs.checkpoints import Checkpoints
from flowrl.runs.files import append_whole, write_atomically

logger = logging.getLogger("flowrl")

FORMAT_VERSION = 1
PACKAGES = ("flowrl", "jax", "flax", "optax", "gymnasium", "numpy", "ray")
RUN, CONFIG, METRICS, SET_ASIDE, LOCK = "run.json", "config.json", "metrics.jsonl", "metrics.set-aside.jsonl", ".lock"
HARMLESS = (LOCK, f".{RUN}.draft", "lost+found", "*.log", "*.out", "*.err")
"""What a new run's folder may already hold. A shell or a scheduler opens the job's log before the job starts."""


class RunFolder:
    """Making one claims the folder. Until `begin()`, nothing in it changes, and `release()` leaves no trace."""

    def __init__(self, path: pathlib.Path, *, resume: bool) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path)
        self._created = not path.exists()
        self._warned = False
        self.reports = 0
        if not self._created and not path.is_dir():
            raise ConfigError(f"the run folder {path} is a file; choose another")
        self._check_content(resume=resume)
        self._lock = filelock.FileLock(path / LOCK, timeout=0, thread_local=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise ConfigError(f"another run is writing to {path}; stop it, or choose another folder") from None
        except OSError as error:
            raise ConfigError(f"cannot write to the run folder {path}: {error.strerror}") from None

    def begin(self, seed: int, settings: Mapping[str, Any] | None, reports: int) -> None:
        """Records what the run is, and sets aside all but the first `reports` reports."""
        try:
            if not (self.path / RUN).exists():
                versions = {name: importlib.metadata.version(name) for name in PACKAGES}
                self._write(RUN, {"format_version": FORMAT_VERSION, "seed": seed, "versions": versions})
            if settings is not None:
                self._write_config({"format_version": config_file.FORMAT_VERSION, **settings})
            self._keep_reports(reports)
        except OSError as error:
            raise ConfigError(f"cannot write to the run folder {self.path}: {error.strerror}") from None

    def append(self, report: Mapping[str, Any]) -> None:
        with self._despite_full_disk():
            append_whole(self.path / METRICS, json.dumps(report).encode() + b"\n")
            self.reports += 1

    def write_profile(self, profile: Mapping[str, Any]) -> None:
        with self._despite_full_disk():
            self._write("profile.json", {"format_version": FORMAT_VERSION, **profile})

    def release(self) -> None:
        self._lock.release()
        if not (self.path / RUN).exists():
            with contextlib.suppress(OSError):
                (self.path / LOCK).unlink(missing_ok=True)
                if self._created:
                    self.path.rmdir()

    def _check_content(self, *, resume: bool) -> None:
        if not (self.path / RUN).exists():
            if not all(any(map(entry.match, HARMLESS)) for entry in self.path.glob("*")):
                raise ConfigError(f"{self.path} is not empty, and holds no run; choose another folder")
            return
        if not resume:
            raise ConfigError(f"{self.path} already holds a run; resume it, or choose another folder")
        version = FORMAT_VERSION
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Nothing else in the file is needed.
            version = int(json.loads((self.path / RUN).read_bytes())["format_version"])
        if version > FORMAT_VERSION:
            raise ConfigError(
                f"{self.path} has format version {version}, and this flowrl reads {FORMAT_VERSION}; upgrade flowrl"
            )

    def _keep_reports(self, count: int) -> None:
        metrics = self.path / METRICS
        lines = metrics.read_bytes().splitlines(keepends=True) if metrics.exists() else []
        kept = [line for line in lines[:count] if line.endswith(b"\n")]
        if later := b"".join(lines[len(kept) :]):
            append_whole(self.path / SET_ASIDE, later.removesuffix(b"\n") + b"\n")
            write_atomically(metrics, b"".join(kept))
        self.reports = len(kept)

    def _write_config(self, settings: Mapping[str, Any]) -> None:
        """Keeps the settings that a resume replaces, as `config.1.json` and so on."""
        current = self.path / CONFIG
        if current.exists() and (before := current.read_bytes()) != _json(settings):
            write_atomically(self.path / f"config.{len(list(self.path.glob('config.*.json'))) + 1}.json", before)
            self._warn_of_another_task(before, settings)
        self._write(CONFIG, settings)

    def _warn_of_another_task(self, before: bytes, settings: Mapping[str, Any]) -> None:
        """It may be meant. But a job script that was copied with its folder also fits, and replaces checkpoints."""
        for key in ("plan", "env"):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if (old := json.loads(before)[key]) != (new := settings[key]):
                    logger.warning("the run in %s had the %s %s, and goes on with %s", self.path, key, old, new)

    def _write(self, name: str, content: Mapping[str, Any]) -> None:
        write_atomically(self.path / name, _json(content))

    @contextlib.contextmanager
    def _despite_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                logger.warning("cannot write reports to %s: %s; training goes on", self.path, error.strerror)
            self._warned = True


def _json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2, default=str).encode() + b"\n"
