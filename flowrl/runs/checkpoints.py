"""A run's numbered checkpoints: finding the newest or best whole one, and pruning the rest."""

from __future__ import annotations

import contextlib
import logging
import pathlib
import shutil
from collections.abc import Iterator

from flowrl.errors import ConfigError
from flowrl.runs.checkpoint import DRAFT_PREFIX, MANIFEST, Checkpoint, DamagedCheckpointError

logger = logging.getLogger("flowrl")

FOLDER = "checkpoints"


class Checkpoints:
    """The folders `checkpoints/000001`, `checkpoints/000002` and so on, of one run."""

    def __init__(self, run_dir: pathlib.Path) -> None:
        self.folder = run_dir / FOLDER

    def paths(self) -> list[pathlib.Path]:
        """Oldest first."""
        found = (path for path in self.folder.glob("*") if path.name.isdecimal())
        return sorted(found, key=lambda path: int(path.name))

    def next_path(self) -> pathlib.Path:
        paths = self.paths()
        return self.folder / f"{int(paths[-1].name) + 1 if paths else 1:06}"

    def find(self, *, best: bool = False) -> Checkpoint | None:
        """The newest whole checkpoint, or the one with the highest score. None if there is none at all."""
        paths = self.paths()[::-1]
        if best and paths:
            if not (scored := self._by_score()):
                raise ConfigError(f"no checkpoint in {self.folder} has a return, so none is the best")
            paths = scored
        problems = []
        for path in paths:
            try:
                checkpoint = Checkpoint.open(path)
                checkpoint.verify()
            except DamagedCheckpointError as error:
                problems.append(str(error))
                continue
            for problem in problems:
                logger.warning("%s; falling back to %s", problem, path.name)
            return checkpoint
        if problems:
            raise ConfigError(f"every checkpoint is damaged, and nothing was changed: {problems[0]}")
        return None

    def set_aside_after(self, checkpoint: Checkpoint | None) -> None:
        """Clears half-written checkpoints, and renames the damaged ones that a resume has passed over."""
        for draft in self.folder.glob(f"{DRAFT_PREFIX}*"):
            shutil.rmtree(draft, ignore_errors=True)
        for path in self.paths():
            if checkpoint is not None and int(path.name) > int(checkpoint.path.name):
                earlier = len(list(self.folder.glob(f"{path.name}.damaged*")))
                path.rename(path.with_name(f"{path.name}.damaged{earlier or ''}"))

    def prune(self, keep: int) -> None:
        """Deletes all but the newest `keep` and the best."""
        best = self._by_score()[:1]
        for path in self.paths()[:-keep]:
            if path not in best:
                # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
                shutil.rmtree(path.rename(path.with_name(DRAFT_PREFIX + path.name)), ignore_errors=True)

    def _by_score(self) -> list[pathlib.Path]:
        """Those with a score, highest first, and among equals the newest."""
        scored = [checkpoint for checkpoint in self._readable() if checkpoint.summary["score"] is not None]
        return [checkpoint.path for checkpoint in sorted(scored, key=lambda one: one.summary["score"])][::-1]

    def _readable(self) -> Iterator[Checkpoint]:
        for path in self.paths():
            with contextlib.suppress(DamagedCheckpointError):
                yield Checkpoint.open(path)


def find_checkpoint(path: pathlib.Path, *, best: bool = False) -> Checkpoint:
    """Takes a run's folder, or one checkpoint's."""
    path = path.expanduser()
    if (path / MANIFEST).exists():
        try:
            checkpoint = Checkpoint.open(path)
            checkpoint.verify()
        except DamagedCheckpointError as error:
            raise ConfigError(str(error)) from None
        return checkpoint
    if path.is_file():
        raise ConfigError(f"{path} is a file; give a run's folder, or a checkpoint's")
    if not path.is_dir():
        raise ConfigError(f"there is no run folder {path}")
    if (found := Checkpoints(path).find(best=best)) is None:
        hint = f"; give the run's folder, {path.parent}" if path.name == FOLDER else ""
        raise ConfigError(f"{path} has no checkpoint{hint}")
    return found
