"""Configs: frozen, keyword-only dataclasses that are checked when they are made."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import operator
import typing
from collections.abc import Callable, Collection
from typing import ClassVar, ParamSpec, Self, TypeAlias, TypeVar

from flowrl.dataflow.stream import AnyStream
from flowrl.errors import ConfigError, quoted, suggest
from flowrl.runs.config.plan_call import note_call
from flowrl.runs.config.scalars import Annotation, Settings, Value
from flowrl.runs.config.values import coerce
from flowrl.visibility import internal

T = TypeVar("T")
AnyConfig = TypeVar("AnyConfig", bound="Config")
P = ParamSpec("P")
Plan = TypeVar("Plan", bound=AnyStream)

Field: TypeAlias = dataclasses.Field[Value]

REQUIRED = dataclasses.MISSING


class IdleSettingError(ConfigError):
    """A setting is not at its default, though the others leave it without effect."""

    setting: str


def option(
    default: T, help: str, *, at_least: float | None = None, above: float | None = None, at_most: float | None = None
) -> T:
    """Declares a field of a `Config`, with its help and its range.

    For a tuple or a list, the range applies to each element. A value outside the range raises `ConfigError` when the
    config is made.

    Args:
        default: The value that the setting has unless it is given. A dict or a list is copied for each config.
        help: The sentence that `flowrl train PLAN --help` shows for the setting.
        at_least: The lowest value allowed.
        above: A bound that the value must exceed.
        at_most: The highest value allowed.

    Returns:
        A dataclass field, to assign in the class's body.
    """
    metadata = {"help": help, "at_least": at_least, "above": above, "at_most": at_most}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=functools.partial(copy.deepcopy, default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The base class of a plan's settings. Each field is also a flag of `flowrl train`, and a key of config files.

    A subclass is a frozen, keyword-only dataclass and needs no decorator. Making a config converts each value to its
    field's type, checks its range, and calls `check()`. An unknown setting or a wrong value raises `ConfigError`.

    To change an inherited field's default and keep its help and range, declare the field again with a plain value.

    Some built-in settings, such as `noisy` and `wrappers`, are marked as added, which leaves their names free for a
    subclass's own use. To change the default of such a setting, also name it in the class statement, as in `class
    Mine(DQNConfig, added=("noisy",))`. Otherwise the field is your own, and built-in code ignores it.

    >>> class SearchConfig(Config):
    ...     population: int = option(32, "Candidates in each generation.", at_least=2)
    >>> SearchConfig(population="1e2")
    SearchConfig(population=100)
    >>> SearchConfig(populaton=8)
    Traceback (most recent call last):
    flowrl.errors.ConfigError: unknown setting 'populaton'; did you mean 'population'?
    """

    _declared: ClassVar[dict[str, Field]] = {}
    _added: ClassVar[dict[str, Field]] = {}
    """The built-in settings whose names users' subclasses may have for something of their own."""
    _added_here: ClassVar[Collection[str]] = ()
    _taken: ClassVar[tuple[str, ...]] = ()
    """Those among them whose names this class has for something of its own."""

    def __init_subclass__(cls, *, added: Collection[str] = ()) -> None:
        bases = cls.__mro__[:0:-1]
        inherited = {field.name: field for base in bases for field in config_fields(base)}
        earlier = {name: field for base in bases if issubclass(base, Config) for name, field in base._added.items()}
        cls._added_here = added
        cls._taken = tuple(name for name in earlier if cls._give_to_user(name, inherited))
        declared = inspect.get_annotations(cls)
        for name, value in list(vars(cls).items()):
            if name in inherited and name not in declared:
                raise TypeError(f"{cls.__name__}.{name} needs a type, as in `{name}: ... = {value!r}`, to take effect")
            if name in inherited and not isinstance(value, dataclasses.Field):
                setattr(cls, name, option(value, **{"help": "", **inherited[name].metadata}))
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        # A decorator, added from habit, refuses to replace these two, and makes new fields without their help.
        del cls.__setattr__, cls.__delattr__
        cls._declared = {**inherited, **{f.name: f for f in dataclasses.fields(cls) if f.name in declared}}
        cls._added = earlier | {name: cls._declared[name] for name in added}

    @classmethod
    def _give_to_user(cls, name: str, inherited: dict[str, Field]) -> bool:
        """If a user's class has an added setting's name, declares it here as that class means it, and returns True."""
        owners = [
            base
            for base in cls.__mro__
            if name in (*vars(base), *inspect.get_annotations(base)) and name not in vars(base).get("_added_here", ())
        ]
        if not owners:
            return False
        inherited.pop(name, None)
        for base in reversed(owners):
            inherited.update((name, one) for one in config_fields(base) if one.name == name and base is not cls)
        if owners[0] is cls and (name in inherited or name in inspect.get_annotations(cls)):
            if name not in vars(cls):  # Or it would inherit the built-in default.
                setattr(cls, name, copy.copy(inherited.get(name)) or dataclasses.field())
        elif name in inherited:
            cls.__annotations__[name] = typing.get_type_hints(owners[0])[name]
            setattr(cls, name, copy.copy(inherited[name]))
        else:  # A method or a constant.
            cls.__annotations__[name] = ClassVar[object]
            setattr(cls, name, vars(owners[0]).get(name))
        return True

    def __new__(cls, **settings: object) -> Self:
        if settings:  # Copying and unpickling pass none.
            check_names(cls, settings)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        kinds = field_types(type(self))
        for name, value in settings_in(self).items():
            object.__setattr__(self, name, read_setting(name, value, kinds[name], self._declared[name]))
        self.check()

    def check(self) -> None:
        """Checks that the settings fit together. It is called when the config is made.

        Override it to add checks of your own, and call `super().check()` in the override.

        Raises:
            ConfigError: The settings do not fit together.
        """

    def refuse_idle(self, *names: str, because: str) -> None:
        """Refuses settings that were changed although the other settings leave them without effect.

        Args:
            *names: The fields that have no effect.
            because: The reason, which completes the message "NAME would have no effect, because ...".

        Raises:
            ConfigError: One of the fields is not at its default.
        """
        for name, value in settings_in(self).items():
            if name in names and value != default_of(self._declared[name]):
                error = IdleSettingError(f"{name} would have no effect, because {because}")
                error.setting = name
                raise error

    @staticmethod
    @internal
    def built_in(config: AnyConfig) -> AnyConfig:
        """The config that built-in code reads added settings from. One whose name a user has taken is at its default.

        If there is such a one, the result is of the nearest class that has taken none. It is called through
        `Config`, since a user's subclass may have this name too.
        """
        if not config._taken:
            return config
        bases = (base for base in type(config).__mro__ if issubclass(base, Config))
        nearest: type = next(base for base in bases if base._added and not base._taken)
        view: AnyConfig = object.__new__(nearest)
        vars(view).update(vars(config), **{name: default_of(config._added[name]) for name in config._taken})
        return view

    @classmethod
    def plan_function(cls, function: Callable[P, Plan]) -> Callable[P, Plan]:
        """Decorates a plan function, so that a run which is started from Python records the plan's name.

        The name is recorded only if the function is installed in the `flowrl.plans` entry-point group, and was called
        with a config of exactly this class and nothing else. `flowrl train --config` can then repeat the run.

        Args:
            function: A function that takes this config and returns a plan.

        Returns:
            A function with the same signature and the same result.
        """

        @functools.wraps(function)
        def noting(*args: P.args, **kwargs: P.kwargs) -> Plan:
            plan = function(*args, **kwargs)
            if [type(given) for given in (*args, *kwargs.values()) if given is not None] == [cls]:
                note_call(plan, noting)
            return plan

        return noting


def _refuse_change(config: Config, name: str, value: object = None) -> None:
    raise dataclasses.FrozenInstanceError(f"a config cannot be changed; use dataclasses.replace(config, {name}=...)")


Config.__setattr__ = Config.__delattr__ = _refuse_change  # type: ignore[method-assign,assignment]


def read_setting(name: str, value: object, kind: Annotation, field: Field) -> Value:
    """A value as the field's type, and within its range. `name` says where it was given, for a message."""
    value = coerce(name, value, kind)
    for number in value if isinstance(value, tuple | list) else (value,):
        _check_range(name, field, number)
    return value


def default_of(field: Field) -> Value:
    """A field's default, or `REQUIRED`."""
    if callable(field.default_factory):  # Not by identity: a class that is pickled by value gets copies of `MISSING`.
        return field.default_factory()
    return REQUIRED if isinstance(field.default, type(REQUIRED)) else field.default


def field_types(config_class: type) -> dict[str, Annotation]:
    """Each field's type."""
    hints = typing.get_type_hints(config_class)
    return {field.name: hints[field.name] for field in config_fields(config_class)}


def check_names(config_class: type, settings: Settings) -> None:
    """Raises `ConfigError` for an unknown setting, or a required one that is missing."""
    fields = {field.name: field for field in config_fields(config_class)}
    for name in settings:
        if name not in fields:
            raise ConfigError(f"unknown setting {name!r}; {suggest(name, fields)}")
    for name, field in fields.items():
        if name not in settings and default_of(field) is REQUIRED:
            raise ConfigError(f"the setting {name!r} is required")


def config_fields(cls: type) -> list[Field]:
    """The settings of a `Config` or of any dataclass."""
    if issubclass(cls, Config):
        return list(cls._declared.values())
    return [field for field in dataclasses.fields(cls) if field.init] if dataclasses.is_dataclass(cls) else []


def settings_in(config: object) -> dict[str, Value]:
    """The value of each setting of a `Config` or of any dataclass."""
    return {field.name: getattr(config, field.name) for field in config_fields(type(config))}


def _check_range(name: str, field: Field, value: object) -> None:
    if not isinstance(value, int | float):
        return
    limits = field.metadata
    for key, inside in (("at_least", operator.ge), ("above", operator.gt), ("at_most", operator.le)):
        if limits.get(key) is not None and not inside(value, limits[key]):
            limit = format(limits[key], "," if isinstance(limits[key], int) else "g")
            raise ConfigError(f"{name} must be {key.replace('_', ' ')} {limit}, not {quoted(value)}")
