"""`flowrl graph`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from flowrl.cli.arguments import read_settings
from flowrl.cli.flags import take
from flowrl.cli.train import Overrides
from flowrl.dataflow.inspect import drawing
from flowrl.errors import ConfigError, printable
from flowrl.runs.config.base import Config, field_types, option
from flowrl.runs.config.options import RunOptions
from flowrl.runtime.executor import as_executor

FORMATS = {"text": drawing.to_text, "mermaid": drawing.to_mermaid, "html": drawing.to_html}
DESCRIPTION = (
    "Prints a plan's stages, where each would run, and its resources, without starting it. It accepts every setting "
    "of `flowrl train`, so that one config file serves both, and ignores those for stopping, saving and reports."
)


class GraphOptions(Config):
    """How to draw."""

    format: Literal["text", "mermaid", "html"] = option("text", "Draw as plain text, a Mermaid chart or an HTML page.")


def run(arguments: Sequence[str]) -> None:
    groups = {"the drawing": GraphOptions, "actors": Overrides, "the run": RunOptions}
    plan, settings = read_settings(arguments, "graph", groups, DESCRIPTION)
    if "format" in field_types(plan.config_class):
        raise ConfigError(f"{plan.name}: 'format' is a setting of `flowrl graph`; rename the config's field")
    options = GraphOptions(**take(settings, GraphOptions))
    config = plan.make_config(take(settings, plan.config_class))
    chosen = Overrides(**take(settings, Overrides)).make_executor()
    built = plan.build(config)
    built.check()
    print(printable(FORMATS[options.format](built.stages, None if chosen is None else as_executor(chosen))))
