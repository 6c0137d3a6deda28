"""`flowrl league`."""

from __future__ import annotations

import json
import pathlib
from collections.abc import Sequence

from flowrl.cli.arguments import Parser
from flowrl.errors import ConfigError, printable
from flowrl.league.table import WinTable
from flowrl.runs.saving import state as codec
from flowrl.runs.saving.checkpoints import find_checkpoint


class _Arguments:
    run_dir: pathlib.Path
    json: bool


def run(arguments: Sequence[str]) -> None:
    parser = Parser(prog="flowrl league", description="Shows the Elo ratings and the win table of a run's league.")
    parser.add_run_dir()
    parser.add_argument("--json", action="store_true", help="Print the roles and the table as one JSON object.")
    given = parser.parse_args(arguments, _Arguments())
    checkpoint = find_checkpoint(given.run_dir)
    resources = checkpoint.manifest["state"]["resources"].values()  # A league's state has no arrays to load.
    leagues = [codec.decode(saved["state"], []) for saved in resources if saved["kind"] == "League"]
    if not leagues:
        raise ConfigError(f"{checkpoint.path} holds no league")
    for league in leagues:
        table = WinTable()
        table.set_state(league["table"])
        if given.json:
            print(json.dumps({"roles": league["roles"], **league["table"]}))
        else:
            print(printable(table.draw(league["roles"])))
