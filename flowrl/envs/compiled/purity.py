"""Finds what a compiled env does beside its arguments and results. Compiled code would silently leave that out."""

from __future__ import annotations

import functools
import gc
import inspect
import pickle
import random
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, ModuleType
from typing import TypeVar

import numpy as np

from flowrl.envs.compiled.protocol import JaxEnv
from flowrl.envs.notices import EnvContractError

Result = TypeVar("Result")

_ONCE = "which would happen only once, while it is traced"
_USE_THE_STATE = "keep whatever changes in the state that it returns"
_USE_THE_KEY = "draw from its key, with jax.random"

_MOST_LINKS = 6
"""From `jax.jit(lambda: self.x)` to the env, through its function, closure and cell, are fewer references."""


def call_purely(env: JaxEnv, call: Callable[[], Result], function: str) -> Result:
    """Raises `EnvContractError` if the call changes the env, or draws a random number that is not from JAX."""
    attributes, before = dict(vars(env)), set(_contents(env))
    result = call()
    for name, value in vars(env).items():
        is_cached = isinstance(inspect.getattr_static(type(env), name, None), functools.cached_property)
        if attributes.get(name, env) is not value and not is_cached:
            raise EnvContractError(f"{function} sets self.{name}, {_ONCE}", _USE_THE_STATE)
    if (after := set(_contents(env))) == before:
        return result
    result = call()  # Filling a cache is harmless, and so is a module that draws when it is first imported.
    for deed, remedy, _ in set(_contents(env)) - after:
        raise EnvContractError(f"{function} {deed}, {_ONCE}", remedy)
    return result


def bound_attribute(env: JaxEnv) -> str | None:
    """An attribute that is a function which holds this very env, and so cannot see the values that a copy is given."""
    for name, value in vars(env).items():
        held = [value] if callable(value) else []
        for _ in range(_MOST_LINKS):
            held = [part for one in held for part in _parts(one)]
            if any(one is env for one in held):
                return name
    return None


def _parts(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        return [value.__closure__, value.__defaults__]  # Its globals lead to the whole program.
    return [] if isinstance(value, type | ModuleType) else gc.get_referents(value)


def _contents(env: JaxEnv) -> Iterator[tuple[str, str, Hashable]]:
    """For each thing that can be changed in place: how to say that it was, the remedy, and how it stands now."""
    yield "draws from np.random", _USE_THE_KEY, pickle.dumps(np.random.get_state())
    yield "draws from Python's random", _USE_THE_KEY, random.getstate()
    for name, value in vars(env).items():
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            yield f"draws from self.{name}", _USE_THE_KEY, pickle.dumps(value)
        elif isinstance(value, np.ndarray):
            yield f"changes self.{name}", _USE_THE_STATE, hash(value.tobytes())
        elif isinstance(value, list | set | dict):
            items = value.values() if isinstance(value, dict) else value
            yield f"changes self.{name}", _USE_THE_STATE, tuple(map(id, items))
