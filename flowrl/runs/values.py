"""Reads a setting, as typed in a flag or a file, as the type that its field declares."""

from __future__ import annotations

import decimal
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from flowrl.errors import ConfigError, suggest
from flowrl.runs.config_file import parse_yaml

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?(\d+(_\d+)*)?|\.\d+)([eE][+-]?\d{1,3})?")
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def coerce(name: str, value: Any, kind: Any) -> Any:
    """Returns `value` as `kind`, or raises `ConfigError`. Types that it does not know pass unchanged."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _coerce_union(name, value, parts)
    if origin is Literal:
        for choice in parts:
            if str(value).casefold() == str(choice).casefold():
                return choice
        raise ConfigError(f"{name} cannot be {value!r}; {suggest(str(value), map(str, parts))}")
    if (origin or kind) in (tuple, list, Sequence):
        return _coerce_sequence(name, value, origin or kind, parts)
    if (origin or kind) in (dict, Mapping):
        parsed = parse_yaml(value, name) if isinstance(value, str) else value
        if not isinstance(parsed, Mapping):
            raise ConfigError(f"{name} must be a mapping, such as '{{gravity: 9.8}}', not {value!r}")
        return dict(parsed)
    if kind is bool:
        if str(value).casefold() not in _TRUTH:
            raise ConfigError(f"{name} must be true or false, not {value!r}")
        return _TRUTH[str(value).casefold()]
    if kind in (int, float):
        return _coerce_number(name, value, kind)
    if kind is str:
        if value is None:
            raise ConfigError(f"{name} needs a value")
        if not isinstance(value, str | os.PathLike):
            raise ConfigError(f"{name} must be text, not {value!r}; in a file, put it in quotes")
        return os.fspath(value)
    return value


def is_flag(kind: Any) -> bool:
    """Whether a setting of this type can be given as a bare `--name`."""
    return kind is bool or (typing.get_origin(kind) is not Literal and bool in typing.get_args(kind)[:1])


def is_sequence(kind: Any) -> bool:
    """Whether a setting of this type takes several values."""
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    return (typing.get_origin(kind) or kind) in (tuple, list, Sequence)


def _coerce_union(name: str, value: Any, parts: tuple[Any, ...]) -> Any:
    if type(None) in parts and (value is None or (isinstance(value, str) and value.casefold() in ("none", "null"))):
        return None
    errors = []
    for part in parts:
        if part is not type(None):
            try:
                return coerce(name, value, part)
            except ConfigError as error:
                errors.append(error)
    raise errors[0]


def _coerce_sequence(name: str, value: Any, container: Any, parts: tuple[Any, ...]) -> Any:
    if isinstance(value, str):
        value = value.strip("[]()").replace(",", " ").split()
    elif isinstance(value, numbers.Number):
        value = [value]
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{name} must be a list, not {value!r}")
    fixed = container is tuple and bool(parts) and Ellipsis not in parts
    if fixed and len(value) != len(parts):
        raise ConfigError(f"{name} must have {len(parts)} values, not {len(value)}")
    kinds = parts if fixed else [parts[0] if parts else Any] * len(value)
    elements = [coerce(name, element, kind) for element, kind in zip(value, kinds, strict=True)]
    return elements if container is list else tuple(elements)


def _coerce_number(name: str, value: Any, kind: type) -> int | float:
    number: Any = value
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        number = decimal.Decimal(value.strip())
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        number = math.nan
    if not math.isfinite(number) or (kind is int and number != int(number)):
        raise ConfigError(f"{name} must be {'a whole number' if kind is int else 'a finite number'}, not {value!r}")
    return int(number) if kind is int else float(number)
