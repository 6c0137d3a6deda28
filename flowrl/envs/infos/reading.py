"""Reads the info fields from what Python envs return."""

from __future__ import annotations

import numpy as np

from flowrl.envs.infos.fields import InfoFields
from flowrl.envs.interfaces import Info
from flowrl.envs.notices import Notices
from flowrl.errors import suggest
from flowrl.trees import Array

SILENT_STEPS = 1000
"""A key that an env has not given in this many steps may be misspelt."""


class StepInfos:
    """Reads the chosen keys from the infos of some envs' steps. A value of None counts as missing.

    Attributes:
        current: [envs, width], the latest step's packed vectors.
    """

    def __init__(self, fields: InfoFields, count: int, notices: Notices) -> None:
        self.fields, self._notices = fields, notices
        self.current = np.zeros((count, fields.width))
        self._steps, self._keys_seen = 0, set[str]()

    def clear(self) -> None:
        """Begins a step."""
        self.current[:] = 0

    def read(self, index: int, info: Info) -> None:
        """Takes the info of one env."""
        self._watch(info, 1)
        for key in self.fields.shapes:
            if (value := info.get(key)) is not None:
                self.fields.write(self.current[index], key, value)

    def read_batch(self, info: Info, envs: Array) -> None:
        """Takes a vector env's info for the envs that are marked. Under `_key` it may say who has a key."""
        self._watch(info, int(envs.sum()))
        for key in self.fields.shapes:
            if (values := info.get(key)) is None or not (given := envs & info.get(f"_{key}", True)).any():
                continue
            if isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object):
                for index in np.flatnonzero(given).tolist():
                    if values[index] is not None:
                        self.fields.write(self.current[index], key, values[index])
            else:
                self.fields.write(packed := self.current.copy(), key, values)
                self.current[given] = packed[given]

    def _watch(self, info: Info, steps: int) -> None:
        if self._steps >= SILENT_STEPS:
            return
        self._steps += steps
        self._keys_seen.update(key for key in info if isinstance(key, str))
        if self._steps >= SILENT_STEPS:
            for key in sorted(self.fields.shapes.keys() - self._keys_seen):
                self._notices.warn(
                    f"info {key}",
                    f"none of its first {SILENT_STEPS:,} steps had info[{key!r}], which info_fields names",
                    f"Of the keys that they had, {suggest(key, self._keys_seen)}",
                )
