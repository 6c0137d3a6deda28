"""Marks the members of public classes that only flowrl's own modules use. Nothing is promised of those."""

from __future__ import annotations

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., object])
Instance = TypeVar("Instance")
Class = TypeVar("Class", bound=type)

_methods: weakref.WeakSet[Callable[..., object]] = weakref.WeakSet()
_attributes: weakref.WeakKeyDictionary[type, tuple[str, ...]] = weakref.WeakKeyDictionary()


def internal(method: Function) -> Function:
    """Marks a method or a property, and so those that override it. Put it directly above the `def`."""
    _methods.add(method)
    return method


def internal_attributes(*names: str) -> Callable[[Class], Class]:
    """Marks members of a class that have no `def` in it: its attributes, and what it inherits."""

    def mark(cls: Class) -> Class:
        _attributes[cls] = names
        return cls

    return mark


def as_built_in(instance: Instance) -> Instance:
    """For reading a method or a class attribute that came after the first release, and is not for users to override.

    A user's subclass may already have a member of that name. The result skips those, and has no instance attributes.
    """
    return cast(Instance, super(users[-1], instance)) if (users := users_classes(instance)) else instance


def users_classes(instance: object) -> list[type]:
    """The classes whose members come before those of flowrl's own, nearest first."""
    if type(instance).__module__.startswith("flowrl."):  # Stages ask for each item.
        return []
    return list(itertools.takewhile(lambda cls: not cls.__module__.startswith("flowrl."), type(instance).__mro__))


def is_marked(cls: type, name: str) -> bool:
    """Whether the class, or one of its bases, marks this member as internal."""
    return any(name in _attributes.get(base, ()) or _is_marked(vars(base).get(name)) for base in cls.__mro__)


def _is_marked(member: object) -> bool:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    elif isinstance(member, classmethod | staticmethod):
        member = member.__func__
    return inspect.isfunction(member) and inspect.unwrap(member) in _methods
