"""The arguments by which `eval` and `export` choose a saved policy."""

from __future__ import annotations

import argparse
import pathlib
from typing import Any

from flowrl.cli.arguments import Parser, path_argument
from flowrl.runs.export.exported import policy_entry
from flowrl.runs.saving.checkpoints import find_checkpoint


def make_parser(command: str, description: str) -> Parser:
    parser = Parser(prog=f"flowrl {command}", description=description)
    parser.add_argument("run_dir", metavar="RUN_DIR", type=path_argument, help="A run's folder, or a checkpoint's.")
    parser.add_argument(
        "--best", action="store_true", help="Take the checkpoint with the highest return, not the newest."
    )
    parser.add_argument("--policy", metavar="NAME", help="Which policy, where the run has several.")
    return parser


def find_policy(given: argparse.Namespace) -> tuple[pathlib.Path, dict[str, Any]]:
    """The policy's file, and what the checkpoint says of its env."""
    checkpoint = find_checkpoint(given.run_dir, best=given.best)
    entry = policy_entry(checkpoint, given.policy)
    return checkpoint.path / entry["file"], entry
