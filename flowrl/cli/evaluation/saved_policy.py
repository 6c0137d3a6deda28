"""The arguments by which `eval`, `record` and `export` choose a saved policy."""

from __future__ import annotations

import pathlib

from flowrl.cli.arguments import Parser


class PolicyArguments:
    """What `make_parser` reads."""

    run_dir: pathlib.Path
    best: bool
    policy: str | None


def make_parser(command: str, description: str) -> Parser:
    parser = Parser(prog=f"flowrl {command}", description=description)
    parser.add_run_dir()
    parser.add_argument(
        "--best", action="store_true", help="Use the checkpoint with the highest return instead of the newest."
    )
    parser.add_argument("--policy", metavar="NAME", help="The policy to use, if the run has several.")
    return parser
