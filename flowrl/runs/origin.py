"""The settings of a run that was started from Python, as far as they can be known."""

from __future__ import annotations

import importlib.metadata
import logging
import sys
from collections.abc import Callable

from flowrl.dataflow.stream import AnyStream
from flowrl.envs.importing import import_path
from flowrl.errors import ConfigError, quoted
from flowrl.runs.config.base import config_fields, default_of
from flowrl.runs.config.file import UNSTORABLE, storable
from flowrl.runs.config.options import NOT_STORED, RunOptions
from flowrl.runs.config.plan_call import config_behind, function_behind
from flowrl.runs.config.scalars import Settings, Value
from flowrl.runs.paths import local_path
from flowrl.runs.saving.stored_settings import read_stored_settings

logger = logging.getLogger("flowrl")

_WHAT_IS_KEPT = ("keep_checkpoints", "checkpoint_replay")
"""The run's options whose defaults would lose what a resumed run has been saving."""


def find_settings(plan: AnyStream, options: RunOptions, seed: int | None, executor: object) -> dict[str, Value] | None:
    """What `config.json` should hold, or None if no single config made the plan. Call it before the plan starts.

    They name a plan only if that function of the config gives exactly this one.
    """
    if (config := config_behind(plan)) is None:
        return None
    settings = _stored(config) | _stored(options)
    if isinstance(executor, str) and "executor" in settings:
        settings["executor"] = executor
    if options.resume and options.run_dir is not None:
        _warn_of_forgotten(options.run_dir, config, settings)
    name = _installed_name(function_behind(plan)) if seed in (None, settings.get("seed")) else None
    return settings if name is None else {"plan": name, **settings}


def settings_of(function: Callable[..., AnyStream], config: object) -> dict[str, Value]:
    """What `config.json` should hold for `function(config)`."""
    name = _installed_name(function) or import_path(function)
    return ({} if name is None else {"plan": name}) | _stored(config)


def _warn_of_forgotten(run_dir: str, config: object, settings: Settings) -> None:
    """A script's own config always holds. Where it leaves a default that the run had changed, that may be a slip."""
    try:
        before = read_stored_settings(local_path("run_dir", run_dir))
    except ConfigError as error:
        logger.warning("%s; the run goes on with the settings of its plan", error)
        return
    fields = [*config_fields(type(config)), *(one for one in config_fields(RunOptions) if one.name in _WHAT_IS_KEPT)]
    defaults = storable({field.name: default_of(field) for field in fields})
    if forgotten := [
        f"{name} from {quoted(before[name])} to {quoted(settings[name])}"
        for name, default in defaults.items()
        if name in before and name in settings and _forgets(before[name], settings[name], default)
    ]:
        logger.warning("the resumed run had settings that are not given now; it changes %s", ", ".join(forgotten))


def _forgets(before: object, now: object, default: object) -> bool:
    if isinstance(before, dict) and isinstance(now, dict) and before.keys() - now.keys():
        return True
    return before != now == default


def _stored(config: object) -> dict[str, Value]:
    stored: dict[str, Value] = {}
    for field in config_fields(type(config)):
        value = getattr(config, field.name)
        if field.name in NOT_STORED:
            continue
        if as_text := storable({field.name: value}):
            stored |= as_text
        elif value is not default_of(field):
            stored[field.name] = _by_name(value) or UNSTORABLE
    return stored


def _by_name(value: object) -> str | list[str] | None:
    """A class or a function as `module:name`, or a tuple of those and of names as a list."""
    if not isinstance(value, tuple):
        return import_path(value)
    names = [one if isinstance(one, str) else import_path(one) or "" for one in value]
    return names if all(names) else None


def _installed_name(function: Callable[..., AnyStream] | None) -> str | None:
    """It looks only in modules that are loaded, since no other can have made a plan."""
    for point in () if function is None else importlib.metadata.entry_points(group="flowrl.plans"):
        if getattr(sys.modules.get(point.module), point.attr or "", None) is function:
            return point.name
    return None
