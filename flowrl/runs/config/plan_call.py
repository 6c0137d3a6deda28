"""What a plan keeps of the call that made it, so that a run can record how to make it again."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from flowrl.dataflow.stream import AnyStream


class SourceConfig(NamedTuple):
    """The config that made a resource. It stays on the driver: in a pickled resource it is empty."""

    config: object = None

    def __reduce__(self) -> tuple[type[SourceConfig], tuple[()]]:
        return SourceConfig, ()


def config_behind(plan: AnyStream) -> object:
    """The config that made the plan's resources, or None if no single one did."""
    notes = [resource.source_config for resource in plan.resources.values()]
    configs = [note.config for note in notes if isinstance(note, SourceConfig)]
    return configs[0] if len(set(map(id, configs))) == 1 else None


class PlanCall(NamedTuple):
    """Says that a plan is `function(config)`. An edit makes a new stream, which has none.

    Attributes:
        contents: What the plan's resources held when the function returned.
    """

    function: Callable[..., AnyStream]
    contents: list[object]


def note_call(plan: AnyStream, function: Callable[..., AnyStream]) -> None:
    """Notes that `function` made the plan from its config alone."""
    plan.origin = PlanCall(function, _contents(plan))


def function_behind(plan: AnyStream) -> Callable[..., AnyStream] | None:
    """The function that gives exactly this plan. None if a resource has changed since, as by `store.add(...)`."""
    if not isinstance(call := plan.origin, PlanCall):
        return None
    now = _contents(plan)
    return call.function if len(now) == len(call.contents) and all(map(operator.is_, now, call.contents)) else None


def _contents(plan: AnyStream) -> list[object]:
    values = [value for resource in plan.resources.values() for value in vars(resource).values()]
    return values + [part for value in values if isinstance(value, dict) for part in (*value, *value.values())]
