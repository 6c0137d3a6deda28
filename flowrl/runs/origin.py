"""The settings of a run that was started from Python, as far as they can be known."""

from __future__ import annotations

import importlib.metadata
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle

from flowrl.dataflow.resource import Resource
from flowrl.dataflow.stream import Stream
from flowrl.errors import ConfigError, quoted
from flowrl.runs.config.base import config_fields, default_of
from flowrl.runs.config.file import UNSTORABLE, storable
from flowrl.runs.config.options import NOT_STORED, RunOptions
from flowrl.runs.paths import local_path
from flowrl.runs.saving.stored_settings import read_stored_settings

logger = logging.getLogger("flowrl")

_WHAT_IS_KEPT = ("keep_checkpoints", "checkpoint_replay")
"""The run's options whose defaults would lose what a resumed run has been saving."""

_configs: weakref.WeakKeyDictionary[Resource, Any] = weakref.WeakKeyDictionary()


def remember(resource: Resource, config: Any) -> None:
    """Notes which config made a resource, so that a run of any plan that uses it can record that config."""
    _configs[resource] = config


def find_settings(plan: Stream[Any], options: RunOptions, seed: int | None, executor: object) -> dict[str, Any] | None:
    """What `config.json` should hold, or None if no single config made the plan. Call it before the plan starts.

    They name a plan only if that function of the config gives exactly this one.
    """
    configs = {id(_configs[one]): _configs[one] for one in plan.resources.values() if one in _configs}
    if len(configs) != 1:
        return None
    (config,) = configs.values()
    settings = _stored(config) | _stored(options)
    if isinstance(executor, str) and "executor" in settings:
        settings["executor"] = executor
    if options.resume and options.run_dir is not None:
        _warn_of_forgotten(options.run_dir, config, settings)
    if seed in (None, settings.get("seed")):
        for name, function in _installed():
            if function.__module__ == type(config).__module__ and _gives(function, config, plan):
                return {"plan": name, **settings}
    return settings


def settings_of(function: Callable[..., Any], config: Any) -> dict[str, Any]:
    """What `config.json` should hold for `function(config)`."""
    name = next((name for name, other in _installed() if other is function), None) or _import_path(function)
    return ({} if name is None else {"plan": name}) | _stored(config)


def _warn_of_forgotten(run_dir: str, config: Any, settings: Mapping[str, Any]) -> None:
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


def _stored(config: Any) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for field in config_fields(type(config)):
        value = getattr(config, field.name)
        if field.name in NOT_STORED:
            continue
        if as_text := storable({field.name: value}):
            stored |= as_text
        elif value is not default_of(field):
            stored[field.name] = _import_path(value) or UNSTORABLE
    return stored


def _import_path(value: Any) -> str | None:
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    if module == "__main__":  # In another process, that is another script.
        return None
    return f"{module}:{name}" if getattr(sys.modules.get(module), name, None) is value else None


def _installed() -> Iterator[tuple[str, Callable[..., Any]]]:
    """The installed plans whose modules are loaded. No other can have made a plan."""
    for point in importlib.metadata.entry_points(group="flowrl.plans"):
        if callable(function := getattr(sys.modules.get(point.module), point.attr or "", None)):
            yield point.name, function


def _gives(function: Callable[..., Any], config: Any, plan: Stream[Any]) -> bool:
    """Equal pickles rule out an edit, and a network, loss or optimizer of the user's own."""
    try:
        again = function(config)
        return bool(again.stage_names == plan.stage_names and cloudpickle.dumps(again) == cloudpickle.dumps(plan))
    except Exception:  # It takes another config, or the plan is running or holds what cannot be pickled.
        return False
