"""`flowrl train`."""

from __future__ import annotations

import dataclasses
import pathlib
import re
import secrets
import time
from collections.abc import Sequence
from typing import Literal

from flowrl.cli.arguments import read_settings
from flowrl.cli.flags import as_flag, take
from flowrl.dataflow.actors.executor import Executor
from flowrl.errors import ConfigError, printable
from flowrl.runs.config.base import Config, field_types, option, settings_in
from flowrl.runs.config.file import storable
from flowrl.runs.config.options import NOT_STORED, RunOptions
from flowrl.runs.recorded import RecordedRun
from flowrl.runs.reporting.progress import say
from flowrl.runs.train import train_recorded
from flowrl.runtime.executor import RayExecutor

DESCRIPTION = "Trains a plan until a stop condition is reached or you press Ctrl-C, and saves the run in a folder."


class Overrides(Config):
    """What the run takes over for a plan whose config lacks these fields."""

    seed: int | None = option(None, "The seed for the stages and for the order of inline results.", at_least=0)
    executor: Literal["ray", "inline"] | None = option(None, "Run the actors on Ray, or all inline in this process.")
    address: str | None = option(None, "The address of a Ray cluster to use. By default, flowrl starts its own.")

    def check(self) -> None:
        if self.executor == "inline":
            self.refuse_idle("address", because="the executor is inline")

    def make_executor(self) -> str | Executor | None:
        return self.executor if self.address is None else RayExecutor(self.address)


def run(arguments: Sequence[str]) -> None:
    plan, settings = read_settings(arguments, "train", {"the run": RunOptions, "actors": Overrides}, DESCRIPTION)
    if clashing := field_types(plan.config_class).keys() & field_types(RunOptions).keys():
        raise ConfigError(f"{plan.name}: {clashing.pop()!r} is a setting of every run; rename the config's field")
    config = plan.make_config(take(settings, plan.config_class))
    overrides = Overrides(**take(settings, Overrides))
    options = RunOptions(**take(settings, RunOptions))
    if options.run_dir is None and not options.resume:
        options = dataclasses.replace(options, run_dir=_new_folder(plan.name, _task(config)))
    given = {name: value for name, value in settings_in(overrides).items() if value is not None}
    everything = {"plan": plan.name, **given, **settings_in(config), **settings_in(options)}
    stored = storable({name: value for name, value in everything.items() if name not in NOT_STORED})
    recorded = RecordedRun(
        plan.build(config), options, seed=overrides.seed, executor=overrides.make_executor(), settings=stored
    )
    outcome = train_recorded(recorded)
    reason = "The plan ended" if outcome.stopped_by == "end" else f"Reached {as_flag(outcome.stopped_by)}"
    say(f"{reason} after {outcome.report['elapsed_s']:.1f} s. The run is in {printable(outcome.run_dir)}")


def _task(config: object) -> object:
    return getattr(config, "env", "") or pathlib.PurePath(str(getattr(config, "dataset", None) or "")).name


def _new_folder(plan: str, env: object) -> str:
    """Its random ending keeps apart the runs of a sweep, which all start in the same second."""
    task = f"{plan}-{getattr(env, '__name__', env)}".encode(errors="replace")[:100].decode(errors="ignore")
    name = f"{task}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    return str(pathlib.Path("runs", re.sub(r"[^\w.]+", "-", name)))
