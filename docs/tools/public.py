"""What is public, for the API reference and for the snapshot test alike."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
from typing import Any

import flowrl
from flowrl.runs.config.base import config_fields, default_of
from flowrl.visibility import is_marked

MODULES = ("flowrl", "flowrl.testing", "flowrl.tune", "flowrl_plans")
"""The public API is the `__all__` of these."""


@functools.cache
def public_api() -> dict[str, Any]:
    """Each public object, by its full name."""
    modules = map(importlib.import_module, MODULES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in sorted(module.__all__)}


def public_bases(cls: type) -> list[str]:
    """The nearest of a class's bases that users can name."""
    names = {value: name for name, value in public_api().items() if isinstance(value, type)}
    bases = [base for base in cls.__mro__[1:] if base in names]
    return [names[base] for base in bases if not any(base in other.__mro__[1:] for other in bases)]


def is_internal(cls: type, member: str) -> bool:
    if is_config(cls) and cls.__module__.startswith("flowrl_plans"):  # Their methods serve their own plan's wiring.
        return True
    return is_marked(cls, member)


def field_names(cls: type) -> set[str]:
    """Of a dataclass or a named tuple."""
    if issubclass(cls, tuple):
        return set(getattr(cls, "_fields", ()))
    return {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()


def own_members(cls: type) -> dict[str, Any]:
    """The public methods and attributes that a class declares beyond its public bases, apart from fields."""
    inherited = [public_api()[name] for name in public_bases(cls)]
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("flowrl")]
    members = {name: member for base in ours for name, member in _declared(base).items()}
    known = {name for each in inherited for base in each.__mro__ for name in _declared(base)} | field_names(cls)
    return {
        name: member
        for name, member in members.items()
        if not (name.startswith("_") or name in known or is_internal(cls, name))
    }


def _declared(cls: type) -> dict[str, Any]:
    return dict.fromkeys(inspect.get_annotations(cls)) | dict(vars(cls))


def own_settings(cls: type) -> list[dataclasses.Field[Any]]:
    """A config's fields, without those that a public base has with the same default."""
    inherited = {
        field.name: default_of(field) for name in public_bases(cls) for field in config_fields(public_api()[name])
    }
    return [field for field in config_fields(cls) if inherited.get(field.name, ...) != default_of(field)]


def is_config(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, flowrl.Config)
