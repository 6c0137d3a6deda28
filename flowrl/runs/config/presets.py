"""Presets: config files that packages ship, found by name through the `flowrl.presets` entry-point group."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import logging
import pathlib
from collections.abc import Iterator

from flowrl.dataflow.failure import describe
from flowrl.errors import ConfigError, suggest
from flowrl.runs.config.base import field_types
from flowrl.runs.config.file import read_config_file
from flowrl.runs.config.options import RunOptions
from flowrl.runs.config.scalars import Value

logger = logging.getLogger("flowrl")

ENTRY_POINT_GROUP = "flowrl.presets"


@dataclasses.dataclass(frozen=True)
class Preset:
    """The file `NAME.yaml` in a package that an entry point names."""

    name: str
    path: pathlib.Path

    @property
    def description(self) -> str:
        """Its first line, if that is a comment."""
        first = self.path.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
        return first.lstrip("#").strip() if first.startswith("#") else ""

    def read(self) -> dict[str, Value]:
        """All of its settings, with `plan`."""
        settings = read_config_file(self.path)
        if settings.get("plan") is None:
            raise ConfigError(f"{self.path}: a preset must name its plan, as in `plan: ppo`")
        return settings


def load_preset(name: str) -> dict[str, Value]:
    """Returns a preset's settings, as keyword arguments for its plan's config.

    The result leaves out `plan`, the stop conditions and the other settings of the run. Use it as in
    `PPOConfig(**flowrl.load_preset("ppo-mujoco") | {"env": "Walker2d-v5"})`.

    Args:
        name: The preset's name, in any letter case. `flowrl plans` lists the names.

    Raises:
        ConfigError: No installed preset has that name, or its file cannot be read.
    """
    left_out = {"plan", *field_types(RunOptions)}
    return {key: value for key, value in find_preset(name).read().items() if key not in left_out}


def normal_name(name: str) -> str:
    """Plans and presets are found in any letter case, and with hyphens or underscores."""
    return name.strip().casefold().replace("_", "-")


def find_preset(name: str) -> Preset:
    presets = installed_presets()
    if normal_name(name) not in presets:
        raise ConfigError(f"unknown preset {name!r}; {suggest(name, presets)}")
    return presets[normal_name(name)]


def installed_presets() -> dict[str, Preset]:
    """By name, in alphabetical order."""
    presets: dict[str, Preset] = {}
    for folder in _folders():
        for path in folder.glob("*.yaml"):
            name = normal_name(path.stem)
            if (first := presets.setdefault(name, Preset(name, path))).path != path:
                logger.warning("two presets are named %s; %s hides %s", name, first.path, path)
    return dict(sorted(presets.items()))


def _folders() -> Iterator[pathlib.Path]:
    for point in sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        try:
            folders = list(importlib.import_module(point.module).__path__)
        except Exception as error:  # One broken package must not hide the others' presets.
            logger.warning("the presets in %s cannot be loaded: %s", point.value, describe(error))
        else:
            yield from map(pathlib.Path, folders)
