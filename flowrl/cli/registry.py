"""Finds plans: by their name in the `flowrl.plans` entry-point group, or as `module:function`."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import inspect
import pathlib
import sys
from collections.abc import Callable

from flowrl.dataflow.stream import AnyStream
from flowrl.envs.importing import import_object
from flowrl.errors import ConfigError, suggest
from flowrl.runs.config.base import Config, check_names, field_types
from flowrl.runs.config.presets import normal_name
from flowrl.runs.config.scalars import Settings
from flowrl.runs.config.values import coerce
from flowrl.runs.making import as_plan

ENTRY_POINT_GROUP = "flowrl.plans"


@dataclasses.dataclass(frozen=True)
class PlanFunction:
    """A function that returns a plan, and the class of the config that it takes.

    Attributes:
        config_file: The user's file of settings, if there is one, which messages then name.
    """

    name: str
    function: Callable[..., object]
    config_class: type
    config_file: pathlib.Path | None = None

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    def make_config(self, settings: Settings) -> object:
        check_names(self.config_class, settings)
        kinds = field_types(self.config_class)
        try:
            return self.config_class(**{name: coerce(name, value, kinds[name]) for name, value in settings.items()})
        except ConfigError as error:
            if self.config_file is None:
                raise
            raise ConfigError(f"with the settings in {self.config_file}: {error}") from error

    def build(self, config: object) -> AnyStream:
        return as_plan(self.function() if self.config_class is Config else self.function(config))


def registered() -> dict[str, importlib.metadata.EntryPoint]:
    points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {normal_name(point.name): point for point in sorted(points, key=lambda point: point.name)}


def find_plan(name: str) -> PlanFunction:
    if ":" in name:
        function = import_object(name)
    elif (name := normal_name(name)) in (points := registered()):
        function = points[name].load()
    elif name.endswith((".yaml", ".yml", ".toml", ".json")):
        raise ConfigError("a config file is not a plan's name; put --config before it")
    else:
        raise ConfigError(f"unknown plan {name!r}; {suggest(name, points)}")
    if not callable(function) or isinstance(function, type):
        raise ConfigError(f"{name} must be a function that returns a plan, not {type(function).__name__}")
    return PlanFunction(name, function, _config_class(name, function))


def _config_class(name: str, function: Callable[..., object]) -> type:
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].kind is inspect.Parameter.KEYWORD_ONLY:
        return Config
    annotation = parameters[0].annotation
    if isinstance(annotation, str):  # Only this one is resolved: the others may be for type checkers alone.
        path, annotation = (annotation.split("."), sys.modules.get(getattr(function, "func", function).__module__))
        for part in path:
            annotation = getattr(annotation, part, None)
    if not (isinstance(annotation, type) and dataclasses.is_dataclass(annotation)):
        raise ConfigError(
            f"{name}: annotate its first parameter with its config class, as in "
            f"`{parameters[0].name}: flowrl.PlanConfig`"
        )
    return annotation
