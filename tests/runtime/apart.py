"""Runs a test's scenario in a process of its own, for what depends on how Ray starts."""

import json
import os
import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[2]


def environment(home, **more):
    """A fresh home, and nothing of another Ray's settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return {**kept, "HOME": str(home), "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'plans'}", **more}


def observe(scenario, folder, timeout_s=600, **env_vars):
    """Runs `python -m tests.runtime.SCENARIO`, and returns what it noted and what it printed."""
    home, notes = folder / "home", folder / "notes.json"
    home.mkdir()
    command = [sys.executable, "-m", f"tests.runtime.{scenario}", str(notes)]
    done = subprocess.run(
        command, env=environment(home, **env_vars), cwd=folder, capture_output=True, text=True, timeout=timeout_s
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return {**json.loads(notes.read_text()), "printed": done.stdout + done.stderr}


def write_notes(notes):
    pathlib.Path(sys.argv[1]).write_text(json.dumps(notes))
