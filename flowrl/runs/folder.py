"""A run's folder: `run.json`, `config.json` and `metrics.jsonl`."""

from __future__ import annotations

import importlib.metadata
import json
import pathlib
from collections.abc import Mapping
from typing import Any

from flowrl.errors import ConfigError
from flowrl.runs import config_file
from flowrl.runs.reports import Report

FORMAT_VERSION = 1
PACKAGES = ("flowrl", "jax", "flax", "optax", "gymnasium", "numpy", "ray")


class RunFolder:
    """Making one checks that the folder is free. Nothing is written until `create()`."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise self._taken()

    def create(self, seed: int, settings: Mapping[str, Any] | None) -> None:
        """Claims the folder, and records what the run is."""
        versions = {name: importlib.metadata.version(name) for name in PACKAGES}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._write("run.json", {"format_version": FORMAT_VERSION, "seed": seed, "versions": versions})
            if settings is not None:
                self._write("config.json", {"format_version": config_file.FORMAT_VERSION, **settings})
        except FileExistsError:
            raise self._taken() from None
        except OSError as error:
            raise ConfigError(f"cannot write to the run folder {self.path}: {error.strerror}") from None

    def write(self, report: Report) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(report) + "\n")

    def _write(self, name: str, content: Mapping[str, Any]) -> None:
        with (self.path / name).open("x", encoding="utf-8") as file:
            file.write(json.dumps(content, indent=2, default=str) + "\n")

    def _taken(self) -> ConfigError:
        return ConfigError(f"the run folder {self.path} exists and is not empty; choose another")
