"""Reads a setting, as typed in a flag or a file, as the type that its field declares."""

from __future__ import annotations

import decimal
import enum
import numbers
import os
import pathlib
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from flowrl.errors import ConfigError, quoted, suggest
from flowrl.runs.config.file import parse_yaml
from flowrl.runs.config.scalars import NUMBER, THOUSANDS, Ambiguous, Annotation, SpelledFloat, Value, settle

_LARGEST = sys.float_info.max
_UNIONS = (typing.Union, types.UnionType)
_SEQUENCES = (tuple, list, Sequence)
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def coerce(name: str, value: object, kind: Annotation) -> Value:
    """Returns `value` as `kind`, or raises `ConfigError`. Types that it does not know pass unchanged."""
    origin, parts = _origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        return _coerce_union(name, value, parts)
    if choices := choices_of(kind):
        return _coerce_choice(name, value, choices)
    if origin in _SEQUENCES:
        return _coerce_sequence(name, value, origin, parts)
    if origin in (dict, Mapping):
        return _coerce_mapping(name, value, parts[1] if parts else object)
    if kind is bool:
        if _folded(value) not in _TRUTH:
            raise ConfigError(f"{name} must be true or false, not {quoted(value)}")
        return _TRUTH[_folded(value)]
    if kind in (int, float):
        return _coerce_number(name, value, kind)
    if kind in (str, pathlib.Path):
        return kind(_coerce_text(name, value))
    if origin is Callable and isinstance(value, str | int | float | list | dict | None):
        raise ConfigError(f"{name} must be a function or a class, not {quoted(value)}")
    if isinstance(value, list) and any(isinstance(element, Ambiguous | SpelledFloat) for element in value):
        return [settle(name, element) for element in value]
    return settle(name, value)


def choices_of(kind: Annotation) -> dict[str, object]:
    """The values of a `Literal` or an enum, by their names. Other types have none."""
    if _origin(kind) is Literal:
        return {str(choice): choice for choice in typing.get_args(kind)}
    return dict(kind.__members__) if isinstance(kind, enum.EnumType) else {}


def main_type(kind: Annotation) -> Annotation:
    """The first of a union's types, or the type itself."""
    return typing.get_args(kind)[0] if _origin(kind) in _UNIONS else kind


def is_flag(kind: Annotation) -> bool:
    """Whether a setting of this type can be given as a bare `--name`."""
    return main_type(kind) is bool


def is_sequence(kind: Annotation) -> bool:
    """Whether a setting of this type takes several values."""
    return _origin(main_type(kind)) in _SEQUENCES


def _origin(kind: Annotation) -> Annotation:
    """`list` for `list[int]`, and a plain type itself."""
    return typing.get_origin(kind) or kind


def _folded(value: object) -> str:
    return str(value).strip().casefold().replace("-", "_")


def _coerce_union(name: str, value: object, parts: tuple[Annotation, ...]) -> object:
    if type(None) in parts and (value is None or (isinstance(value, str) and _folded(value) in ("none", "null"))):
        return None
    errors = []
    for part in parts:
        if part is not type(None):
            try:
                return coerce(name, value, part)
            except ConfigError as error:
                errors.append(error)
    raise errors[0]


def _coerce_choice(name: str, value: object, choices: Mapping[str, object]) -> object:
    for spelling in (str, _folded):  # Two choices may differ only in case.
        for label, choice in choices.items():
            if value is choice or spelling(value) in (spelling(label), spelling(getattr(choice, "value", label))):
                return choice
    raise ConfigError(f"{name} cannot be {quoted(value)}; {suggest(str(value), choices)}")


def _coerce_text(name: str, value: object) -> str:
    if value is None:
        raise ConfigError(f"{name} needs a value")
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{name} must be text, not {quoted(value)}; in a file, put it in quotes")
    text: str = str(value) if isinstance(value, Ambiguous) else os.fspath(value)
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):  # The other surrogates stand for a file name's bytes.
        raise ConfigError(f"{name} holds a character that no name can have: {quoted(text)}")
    return text


def _coerce_sequence(name: str, value: object, container: type, parts: tuple[Annotation, ...]) -> object:
    if isinstance(value, str):
        value = [word.strip("'\"") for word in value.strip().strip("[]()").replace(",", " ").split()]
    elif isinstance(value, numbers.Number):
        value = [value]
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{name} must be a list, not {quoted(value)}")
    fixed = container is tuple and bool(parts) and Ellipsis not in parts
    if fixed and len(value) != len(parts):
        raise ConfigError(f"{name} must have {len(parts)} values, not {len(value)}")
    kinds = parts if fixed else [parts[0] if parts else object] * len(value)
    for element, kind in zip(value[1:], kinds[1:], strict=True):
        if kind in (int, float) and isinstance(element, str) and re.fullmatch(r"0\d+", element):
            raise ConfigError(f"{name} has the element {element}; commas part a list, so write 1,024 as 1024")
    elements = [coerce(name, element, kind) for element, kind in zip(value, kinds, strict=True)]
    return elements if container is list else tuple(elements)


def _coerce_mapping(name: str, value: object, kind: Annotation) -> dict[object, object]:
    parsed = parse_yaml(value, name) if isinstance(value, str) else value
    if parsed is not None and not isinstance(parsed, Mapping):
        raise ConfigError(f"{name} must be a mapping, such as '{{gravity: 9.8}}', not {quoted(value)}")
    mapping = {}
    for key, element in (parsed or {}).items():
        if name.endswith("kwargs") and isinstance(key, str):  # Other keys, such as Ray's resources, keep hyphens.
            key = key.replace("-", "_")
        if key in mapping:
            raise ConfigError(f"{name}: the key {quoted(key)} is given twice")
        mapping[key] = coerce(f"{name}[{quoted(key)}]", element, kind)
    return mapping


def _coerce_number(name: str, value: object, kind: type) -> int | float:
    text = value.strip() if isinstance(value, str) else value.text if isinstance(value, SpelledFloat) else ""
    if kind is int and THOUSANDS.fullmatch(text):
        raise ConfigError(f"{name} is {text}, which can mean two things; write {text.replace('.', '_')} for thousands")
    number: decimal.Decimal | float | None = None
    if NUMBER.fullmatch(text):
        number = decimal.Decimal(text)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
    if number is None or not -_LARGEST <= number <= _LARGEST or (kind is int and number != int(number)):
        wanted = "a whole number" if kind is int else "a finite number"
        example = "1000000, 1_000_000 or 1e6" if kind is int else "0.0003 or 3e-4"
        hint = f"; write it as in {example}" if number is None and re.search(r"\d", text) else ""
        raise ConfigError(f"{name} must be {wanted}, not {quoted(value)}{hint}")
    return int(number) if kind is int else float(number)
