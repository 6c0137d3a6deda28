"""Makes flags, their help and hints for wrong ones from the fields of config classes."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import enum
import functools
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from flowrl.cli.registry import find_plan, registered
from flowrl.errors import ConfigError
from flowrl.runs.config.base import REQUIRED, Field, config_fields, default_of, field_types, read_setting
from flowrl.runs.config.scalars import Annotation, Settings, Value
from flowrl.runs.config.values import choices_of, is_flag, is_sequence, main_type

_METAVARS: dict[object, str] = {int: "N", float: "X", dict: "MAPPING", Mapping: "MAPPING"}
_CLOSE = 0.7
"""Among a hundred names, one nearly always shares half of its letters with any word."""


class Setting(NamedTuple):
    """A config's field, with its type resolved."""

    field: Field
    kind: Annotation

    def read(self, name: str, value: object) -> Value:
        return read_setting(name, value, self.kind, self.field)


def settings_of(config_class: type) -> dict[str, Setting]:
    kinds = field_types(config_class)
    for name in kinds.keys() & {"config", "format_version", "help", "plan", "preset"}:
        raise ConfigError(f"{config_class.__name__}: a setting cannot be named {name!r}")
    return {field.name: Setting(field, kinds[field.name]) for field in config_fields(config_class)}


def take(settings: dict[str, Value], config_class: type) -> Settings:
    """Removes and returns those of the settings that a config class has."""
    return {name: settings.pop(name) for name in field_types(config_class) if name in settings}


def add_flag(add_argument: Callable[..., object], setting: Setting) -> None:
    """Adds a setting to a parser or a group. Its value stays as typed, and is left out if it is not given."""
    field, kind = setting
    default = default_of(field)
    shown = "Required." if default is REQUIRED else f"Default: {_show(default)}."
    explanation = field.metadata.get("help", "")
    if default is None and "By default" in explanation:  # It says what having no value leads to.
        shown = ""
    add = functools.partial(add_argument, default=argparse.SUPPRESS, dest=field.name)
    text = f"{explanation} {shown}".strip().replace("%", "%%")
    if is_flag(kind):
        add(as_flag(field.name), nargs="?", const=True, metavar="true|false", help=text)
        add(as_flag(f"no_{field.name}"), action="store_false", help=argparse.SUPPRESS)
    else:
        nargs = "*" if is_sequence(kind) else None
        add(as_flag(field.name), nargs=nargs, metavar=_metavar(kind), help=text)


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def hint(name: str, known: Iterable[str], spelled: Callable[[str], str] = str) -> str:
    """Ends a message about an unknown setting with the plans that have it and a close name, if there are any."""
    name, hints = name[:200].lstrip("-").replace("-", "_").casefold(), []
    if plans := _plans_with(name):
        hints.append(f"it is a setting of {', '.join(plans)}")
    by_folded = {one.casefold(): one for one in sorted(known)}
    longer = sorted((one for one in by_folded if f"_{name}_" in f"_{one}_"), key=len)
    if close := longer or difflib.get_close_matches(name, by_folded, n=1, cutoff=_CLOSE):
        hints.append(f"did you mean {spelled(by_folded[close[0]])!r}?")
    return "; ".join(hints) or "--help lists the settings"


def _plans_with(name: str) -> list[str]:
    """Only packages that are already imported are asked, since another may take long to load."""
    found = []
    for plan, point in registered().items():
        with contextlib.suppress(Exception):  # A broken plan must not hide the user's mistake.
            if point.module.partition(".")[0] in sys.modules and name in field_types(find_plan(plan).config_class):
                found.append(plan)
    return found


def _metavar(kind: Annotation) -> str:
    kind = main_type(kind)
    if is_sequence(kind) and typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    return "|".join(choices_of(kind)) or _METAVARS.get(typing.get_origin(kind) or kind, "TEXT")


def _show(value: object) -> str:
    """A default, as it would be typed."""
    if isinstance(value, tuple | list):
        return " ".join(map(_show, value)) or "empty"
    if isinstance(value, enum.Enum):
        return value.name
    return str(value).lower() if value is None or isinstance(value, bool) else str(value).removesuffix(".0") or "empty"
