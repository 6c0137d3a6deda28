"""`flowrl plans`."""

from __future__ import annotations

from collections.abc import Sequence

from flowrl.cli.arguments import Parser
from flowrl.cli.registry import find_plan, registered
from flowrl.errors import printable
from flowrl.runs.config.presets import installed_presets


def run(arguments: Sequence[str]) -> None:
    Parser(prog="flowrl plans", description="Lists the plans and presets that are installed.").parse_args(arguments)
    names = list(registered())
    for name in names:
        try:
            summary = find_plan(name).summary
        except Exception as error:  # One broken package must not hide the others' plans.
            summary = f"(cannot be loaded: {error})"
        print(printable(f"{name:{max(map(len, names))}}  {summary}"))
    if presets := installed_presets():
        print("\nPresets, for `flowrl train --preset NAME`:")
    for name, preset in presets.items():
        print(printable(f"{name:{max(map(len, presets))}}  {preset.description}"))
