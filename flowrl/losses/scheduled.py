"""Makes the numeric settings of any loss follow schedules.

A loss's settings are its attributes, or the keyword parameters of a function.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, Protocol, TypeAlias, TypeVar, cast, runtime_checkable

import jax
import jax.numpy as jnp
import optax

from flowrl.batch import Batch
from flowrl.errors import ConfigError, quoted, suggest
from flowrl.losses.context import LossContext, LossResult
from flowrl.policies.network import Module
from flowrl.policies.weights import Params
from flowrl.trees import Tree

Result = TypeVar("Result")
Part: TypeAlias = Callable[[Module, Batch, LossContext], Result]
"""A loss, or a learner's `prepare`."""

Schedules: TypeAlias = Mapping[str, optax.Schedule]


@runtime_checkable
class HasFixedSettings(Protocol):
    @property
    def fixed_settings(self) -> Mapping[str, str]:
        """The numeric settings that cannot follow a schedule, each with the reason."""


@runtime_checkable
class Adapting(Protocol):
    @property
    def variables(self) -> Params: ...

    def adapt(self, variables: Params, metrics: Params) -> Params: ...


@dataclasses.dataclass(frozen=True)
class Scheduled(Generic[Result]):
    """Calls `part` with each scheduled setting at its value for the learner's count of updates."""

    part: Part[Result]
    schedules: Schedules

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> Result:
        values = self._values(context.updates)
        variables = {name: values.get(name, own) for name, own in context.variables.items()}
        try:
            return _with_settings(self.part, values)(model, batch, dataclasses.replace(context, variables=variables))
        except jax.errors.JAXTypeError as error:
            error.add_note(f"A scheduled setting ({', '.join(values)}) is a traced array: use jnp on it, and no `if`.")
            raise

    def _values(self, updates: int | jax.Array) -> dict[str, jax.Array]:
        return {name: jnp.asarray(schedule(updates), jnp.float32) for name, schedule in self.schedules.items()}


class ScheduledLoss(Scheduled[LossResult]):
    """It also reports each value as `scheduled_<name>`, which is how `adapt` gets it."""

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        per_row, metrics, outputs = super().__call__(model, batch, context)
        values = {f"scheduled_{name}": value for name, value in self._values(context.updates).items()}
        return per_row, {**metrics, **values}, outputs

    @functools.cached_property
    def variables(self) -> Params:
        with jax.ensure_compile_time_eval():
            first = _with_settings(self.part, {name: float(value) for name, value in self._values(0).items()})
        return first.variables if isinstance(first, Adapting) else {}

    def adapt(self, variables: Params, metrics: Params) -> Params:
        now = _with_settings(self.part, {name: metrics[f"scheduled_{name}"] for name in self.schedules})
        return cast(Adapting, now).adapt(variables, metrics)


def schedules_for(part: Part[Tree], schedules: Schedules) -> Schedules:
    """Those that name one of the part's settings."""
    return {name: schedule for name, schedule in schedules.items() if name in _settings(part)}


def check_schedules(parts: Sequence[Part[Tree]], schedules: Schedules) -> None:
    """Raises `ConfigError` unless each schedule can be traced, and drives a numeric setting of some of the parts."""
    if not isinstance(schedules, Mapping):
        raise ConfigError(f"schedules must be a dict from a loss's settings to schedules, not {quoted(schedules)}")
    for name, schedule in schedules.items():
        if not any(name in _settings(part) for part in parts):
            known = [other for part in parts for other in _settings(part) if _is_numeric(part, other)]
            advice = suggest(str(name), known) if known else "make it an attribute or a keyword parameter of the loss"
            if name == "learning_rate":
                advice = "set decay_updates, or pass an optimizer with that schedule"
            raise ConfigError(f"schedules: the loss has no setting {name!r}; {advice}")
        _check_schedule(name, schedule)
    for part in parts:
        own = schedules_for(part, schedules)
        moving = _with_settings(part, dict.fromkeys(own, math.nan))  # Neither 0 nor None.
        for name in own:
            if not _is_numeric(part, name):
                raise ConfigError(
                    f"{name} cannot be scheduled, because {quoted(_settings(part)[name])} is not a number"
                )
            if isinstance(moving, HasFixedSettings) and name in moving.fixed_settings:
                raise ConfigError(f"{name} cannot be scheduled, because {moving.fixed_settings[name]}")


def is_off(setting: float | jax.Array) -> bool:
    """Whether a setting is 0 for good. One that follows a schedule is an array, and never is."""
    return not isinstance(setting, jax.Array) and not setting


def _check_schedule(name: str, schedule: optax.Schedule) -> None:
    wanted = f"the schedule of {name} must be a JAX function from the count of updates to one number"
    if not callable(schedule):
        raise ConfigError(f"{wanted}, such as optax.linear_schedule(...), not {quoted(schedule)}")
    try:
        value = jax.eval_shape(lambda updates: jnp.asarray(schedule(updates)), jax.ShapeDtypeStruct((), jnp.int32))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{wanted}: {error}".partition("\n")[0]) from error
    if value.shape:
        raise ConfigError(f"{wanted}, not to the shape {value.shape}")


def _is_function(part: object) -> bool:
    return inspect.isroutine(part) or isinstance(part, functools.partial)


def _settings(part: Part[Tree]) -> dict[str, object]:
    if _is_function(part):
        parameters = list(inspect.signature(part).parameters.values())[3:]
        return {one.name: one.default for one in parameters if one.default is not one.empty}
    public = (name for name in dir(part) if not name.startswith("_"))
    return {name: getattr(part, name) for name in public if not isinstance(getattr(type(part), name, None), property)}


def _is_numeric(part: Part[Tree], name: str) -> bool:
    if (value := _settings(part)[name]) is None and dataclasses.is_dataclass(part):
        return any(field.name == name and "float" in str(field.type) for field in dataclasses.fields(part))
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _with_settings(part: Part[Result], values: Mapping[str, object]) -> Part[Result]:
    if _is_function(part):
        return functools.partial(part, **values)
    changed = copy.copy(part)  # Not made anew, since its checks could not read a traced value.
    for name, value in values.items():
        object.__setattr__(changed, name, value)
    return changed
