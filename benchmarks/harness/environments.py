"""The peers' virtual environments, built from their published packages, and what the machine has."""

from __future__ import annotations

import importlib.metadata
import os
import pathlib
import platform
import re
import subprocess
import sys
from typing import Any

import psutil

from .field import BENCHMARKS

_NOTED = {"flowrl", "ray", "stable-baselines3", "sbx-rl", "sample-factory", "torch", "jax", "numpy", "gymnasium"}
_NOTED |= {"mujoco", "ale-py", "gymnax", "rejax"}


class CannotRunError(Exception):
    """A contestant could not be installed, was refused, or failed. The results say so, and the others go on."""


def default_folder() -> pathlib.Path:
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    return pathlib.Path(os.environ.get("FLOWRL_PEER_ENVS") or cache / "flowrl-peers")


class Environments:
    """Builds each on first use, and again when its pins have changed."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder.expanduser().absolute()
        self._failures: dict[str, str] = {}

    def python(self, name: str | None) -> str:
        if name is None:
            return sys.executable
        pins, root = BENCHMARKS / "contestants" / "pins" / f"{name}.txt", self.folder / name
        python, installed = root / "bin" / "python", root / "installed.txt"
        if name not in self._failures and not (installed.exists() and installed.read_text() == pins.read_text()):
            print(f"Installing {name} in {root}", flush=True)
            commands = [] if (root / "bin" / "pip").exists() else [[sys.executable, "-m", "venv", root]]
            for command in (*commands, [python, "-m", "pip", "install", "--quiet", "--requirement", pins]):
                done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
                if done.returncode:
                    reason = cause(done.stdout)
                    self._failures[name] = f"does not install on Python {platform.python_version()}: {reason}"
                    break
            else:
                installed.write_text(pins.read_text())
        if name in self._failures:
            raise CannotRunError(self._failures[name])
        return str(python)

    def versions(self, name: str | None) -> dict[str, str]:
        path = sys.path if name is None else list(map(str, (self.folder / name).glob("lib/*/site-packages")))
        found = {
            str(package.name).lower().replace("_", "-"): package.version
            for package in importlib.metadata.distributions(path=path)
        }
        return {package: found[package] for package in sorted(_NOTED & found.keys())}


def cause(output: str) -> str:
    """The line of a failed program's output that most likely says why, without colours or folders."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[\d;]*m", "", output).splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"(Error|ERROR|Exception|error):", line)]
    return re.sub(r"(?<![\w:/])/(?:[\w.@+-]+/)+", "", (errors or lines or ["no output"])[-1])[:200]


def machine() -> dict[str, Any]:
    info = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
        "python": platform.python_version(),
    }
