"""The settings that a run has stored: in `config.json`, and for when that is lost, in each checkpoint."""

from __future__ import annotations

import contextlib
import logging
import os
import pathlib

from flowrl.errors import FlowrlError
from flowrl.runs.config.file import read_config_file
from flowrl.runs.config.scalars import Value
from flowrl.runs.saving.checkpoint import Checkpoint
from flowrl.runs.saving.checkpoints import Checkpoints
from flowrl.runs.saving.folder import CONFIG

logger = logging.getLogger("flowrl")


def read_stored_settings(run_dir: pathlib.Path) -> dict[str, Value]:
    """What `config.json` holds. Whatever it has lost comes from the newest checkpoint, with a warning.

    Raises `ConfigError` if the file is there and cannot be read: it may hold an edit that only needs mending.
    """
    path, copy = run_dir / CONFIG, _settings_in_checkpoint(run_dir)
    if not os.path.lexists(path):
        if copy:
            logger.warning("%s is missing, so the run's settings are taken from its newest checkpoint", path)
        return copy
    settings = read_config_file(path)
    if settings.get("plan", copy.get("plan")) != copy.get("plan"):  # The run has gone on with another plan since.
        return settings
    if lost := [name for name in copy if name not in settings]:
        logger.warning("%s lacks %s, so the values in the newest checkpoint are taken", path, ", ".join(lost))
    return copy | settings


def _settings_in_checkpoint(run_dir: pathlib.Path) -> dict[str, Value]:
    """The settings in the newest checkpoint that can be read. A checkpoint need not have any."""
    with contextlib.suppress(OSError, FlowrlError):
        for path in reversed(Checkpoints(run_dir).paths()):
            with contextlib.suppress(FlowrlError):
                return dict(Checkpoint.open(path).summary.get("settings") or {})
    return {}
