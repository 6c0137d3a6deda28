"""Finds plans: by their name in the `flowrl.plans` entry-point group, or as `module:function`."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from flowrl.dataflow.stream import Stream
from flowrl.envs.importing import import_object
from flowrl.errors import ConfigError, suggest
from flowrl.runs.config import Config, check_names, field_types
from flowrl.runs.making import as_plan
from flowrl.runs.values import coerce

ENTRY_POINT_GROUP = "flowrl.plans"


@dataclasses.dataclass(frozen=True)
class PlanFunction:
    """A function that returns a plan, and the class of the config that it takes."""

    name: str
    function: Callable[..., Any]
    config_class: type

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    def make_config(self, settings: Mapping[str, Any]) -> Any:
        check_names(self.config_class, settings)
        kinds = field_types(self.config_class)
        return self.config_class(**{name: coerce(name, value, kinds[name]) for name, value in settings.items()})

    def build(self, config: Any) -> Stream[Any]:
        return as_plan(self.function() if self.config_class is Config else self.function(config))


def registered() -> dict[str, importlib.metadata.EntryPoint]:
    points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {point.name.casefold(): point for point in sorted(points, key=lambda point: point.name)}


def find_plan(name: str) -> PlanFunction:
    if ":" in name:
        function = import_object(name)
    elif (name := name.casefold()) in (points := registered()):
        function = points[name].load()
    else:
        raise ConfigError(f"unknown plan {name!r}; {suggest(name, points)}")
    if not callable(function) or isinstance(function, type):
        raise ConfigError(f"{name} must be a function that returns a plan, not {type(function).__name__}")
    return PlanFunction(name, function, _config_class(name, function))


def _config_class(name: str, function: Callable[..., Any]) -> type:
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
