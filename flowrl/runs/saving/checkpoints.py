"""A run's numbered checkpoints: finding the newest or best whole one, and pruning the rest."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import pathlib
import shutil
from collections.abc import Callable, Iterator

from flowrl.errors import ConfigError
from flowrl.runs.paths import local_path
from flowrl.runs.saving.checkpoint import DRAFT_PREFIX, MANIFEST, Checkpoint, DamagedCheckpointError, LeftOut, SaveError

logger = logging.getLogger("flowrl")

FOLDER = "checkpoints"


class Checkpoints:
    """The folders `checkpoints/000001`, `checkpoints/000002` and so on, of one run."""

    def __init__(self, run_dir: pathlib.Path) -> None:
        self.folder = run_dir / FOLDER

    def paths(self) -> list[pathlib.Path]:
        """Oldest first."""
        try:
            found = [path for path in self.folder.iterdir() if path.name.isdecimal()]
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not self.folder.is_symlink():
                return []
            raise ConfigError(f"cannot list the checkpoints in {self.folder}: {error.strerror}") from None
        return sorted(found, key=lambda path: int(path.name))

    def next_path(self) -> pathlib.Path:
        try:
            paths = self.paths()
        except ConfigError as error:
            raise SaveError(str(error)) from None
        return self.folder / f"{int(paths[-1].name) + 1 if paths else 1:06}"

    def find(self, *, best: bool = False, exported: bool = False) -> Checkpoint | None:
        """The newest whole checkpoint, or the one with the highest score. None if there is none at all.

        One that lacks weights, or with `exported` its policies' files, is taken only if there is no other.
        """
        problems: list[str] = []
        candidates = self._opened(problems.append)
        if best and self.paths():
            candidates = iter(scored := _by_score(list(candidates)))
            if not scored:
                damage = "".join(f"; {problem}" for problem in problems[:1])
                raise ConfigError(f"no checkpoint in {self.folder} has a return, so none is the best{damage}")
        partial = None
        for checkpoint in _verified(candidates, problems.append):
            lacking = [one.name for one in checkpoint.left_out if one.weights or (exported and one.group == "policies")]
            if not lacking:
                return _fall_back(problems, checkpoint)
            partial = partial or (list(problems), checkpoint)
            problems.append(f"{checkpoint.path} was saved without {', '.join(lacking)}")
        if partial is not None:
            return _fall_back(*partial)
        if problems:
            raise ConfigError(f"every checkpoint is damaged, and nothing was changed: {problems[0]}")
        return None

    def holding(self, part: LeftOut) -> Checkpoint | None:
        """The newest whole checkpoint with a state that a later one left out."""
        holders = (checkpoint for checkpoint in self._opened(lambda problem: None) if checkpoint.holds(part))
        return next(_verified(holders, lambda problem: logger.warning("%s", problem)), None)

    def set_aside_after(self, checkpoint: Checkpoint | None) -> None:
        """Clears half-written checkpoints, and renames those that a resume has passed over."""
        for draft in self.folder.glob(f"{DRAFT_PREFIX}*"):
            _remove(draft)
        for path in self.paths():
            if checkpoint is not None and int(path.name) > int(checkpoint.path.name):
                names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in itertools.count())
                try:
                    path.rename(next(name for name in names if not os.path.lexists(name)))
                except OSError as error:
                    raise ConfigError(f"cannot set the checkpoint {path} aside: {error.strerror}") from None

    def prune(self, keep: int) -> None:
        """Deletes all but the newest `keep`, the best, and those that hold what the newest left out."""
        opened = list(self._opened(lambda problem: None))
        kept = _by_score(opened)[:1]
        for part in opened[0].left_out if opened else ():
            kept += [checkpoint for checkpoint in opened if checkpoint.holds(part)][:1]
        for path in sorted(set(self.paths()[:-keep]) - {checkpoint.path for checkpoint in kept}):
            try:
                # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
                _remove(path.rename(path.with_name(DRAFT_PREFIX + path.name)))
            except OSError as error:
                logger.warning("cannot delete the old checkpoint %s: %s", path, error.strerror)

    def _opened(self, note: Callable[[str], None]) -> Iterator[Checkpoint]:
        """Those whose manifest is whole, newest first."""
        for path in self.paths()[::-1]:
            try:
                yield Checkpoint.open(path)
            except DamagedCheckpointError as error:
                note(str(error))


def find_checkpoint(path: pathlib.Path, *, best: bool = False) -> Checkpoint:
    """Takes a run's folder, or one checkpoint's."""
    path = local_path("the run folder", path)
    if path.is_file():
        raise ConfigError(f"{path} is a file; give a run's folder, or a checkpoint's")
    if not path.is_dir():
        raise ConfigError(f"there is no run folder {path}")
    is_run = os.path.lexists(path / FOLDER)
    if os.path.isfile(path / MANIFEST) or (not is_run and any(os.path.lexists(path / n) for n in (MANIFEST, "arrays"))):
        checkpoint = Checkpoint.open(path)
        checkpoint.verify()
        return checkpoint
    if (found := Checkpoints(path).find(best=best, exported=True)) is None:
        hint = f"; give the run's folder, {path.parent}" if path.name == FOLDER else f" in {path / FOLDER}"
        raise ConfigError(f"{path} has no checkpoint{hint}")
    return found


def _verified(checkpoints: Iterator[Checkpoint], note: Callable[[str], None]) -> Iterator[Checkpoint]:
    for checkpoint in checkpoints:
        try:
            checkpoint.verify()
        except DamagedCheckpointError as error:
            note(str(error))
        else:
            yield checkpoint


def _by_score(newest_first: list[Checkpoint]) -> list[Checkpoint]:
    """Those with a score, highest first, and among equals the newest."""
    scored = [checkpoint for checkpoint in newest_first if checkpoint.summary["score"] is not None]
    return sorted(scored, key=lambda checkpoint: -checkpoint.summary["score"])


def _fall_back(problems: list[str], checkpoint: Checkpoint) -> Checkpoint:
    for problem in problems:
        logger.warning("%s; falling back to %s", problem, checkpoint.path.name)
    return checkpoint


def _remove(path: pathlib.Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):  # It may be a file or a link.
        path.unlink()
