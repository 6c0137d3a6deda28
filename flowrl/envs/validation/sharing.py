"""Keeps the copies of an env apart: each is an instance of its own, with arguments of its own."""

from __future__ import annotations

import copy
import gc
import logging
import random
import types
import weakref
from collections.abc import Iterable
from multiprocessing.managers import BaseProxy
from typing import ClassVar, TypeAlias

import numpy as np

from flowrl.envs.interfaces import EnvKwargs
from flowrl.envs.notices import Notices
from flowrl.errors import ConfigError

SAME_INSTANCE = "the same env instance was returned for two copies, so each would step the other's episode"
MAKE_ANEW = "Make a new env in every call, and not only new wrappers around one."

MAX_COPIED_BYTES = 10_000_000

_Rng: TypeAlias = np.random.Generator | np.random.RandomState | random.Random
_GLOBAL_RNGS = [getattr(draw, "__self__", None) for draw in (np.random.random, random.random)]


class Lease:
    """Marks an env as being stepped in this process, until `release()`. Raises if it already is."""

    _current: ClassVar[weakref.WeakValueDictionary[int, Lease]] = weakref.WeakValueDictionary()

    def __init__(self, env: object, label: str) -> None:
        self._core = core_of(env)  # While it is kept here, no other object gets its id.
        if self._current.setdefault(id(self._core), self) is not self:
            raise ConfigError(f"{label}: {SAME_INSTANCE}. {MAKE_ANEW}")

    def release(self) -> None:
        if self._current.get(id(self._core)) is self:
            del self._current[id(self._core)]


def core_of(env: object) -> object:
    """The env inside all wrappers."""
    return getattr(env, "unwrapped", env)


def own_kwargs(kwargs: EnvKwargs, place: tuple[int, int], notices: Notices) -> EnvKwargs:
    """A deep copy of an env's arguments, for the copy at `place`, which is (worker index, env index)."""
    # Keyed by id, as `deepcopy` keeps what it has copied. What is entered here takes the place of a copy.
    copies: dict[int, object] = {}
    held = _held_by(kwargs.values())
    for key, part in held.items():
        if isinstance(part, types.MethodType) and id(part.__self__) in held:
            continue  # It goes with the copy of its owner.
        if _is_shared(part):
            copies[key] = part
        elif isinstance(part, np.ndarray) and part.nbytes > MAX_COPIED_BYTES:
            copies[key] = part
            problem = f"an array of {part.nbytes / 1e6:.0f} MB among the arguments is shared by the envs of one process"
            remedy = "If they change it, copy it in the env's __init__. If not, set its flags.writeable = False."
            notices.warn("shared array", problem, remedy)
        elif isinstance(part, _Rng) and any(place):
            copies[key] = _branch(part, place)
    own = {}
    for name, value in kwargs.items():
        known = len(copies)
        try:
            own[name] = copy.deepcopy(value, copies)
        except Exception as error:
            while len(copies) > known:  # These may be half built.
                copies.popitem()
            own[name] = copies[id(value)] = value
            problem = f"the argument {name!r} cannot be copied ({error}), so the envs of one process share it"
            notices.warn(f"shared {name}", problem, "If they change it, make it in the env's __init__.")
    return own


def _held_by(values: Iterable[object]) -> dict[int, object]:
    """By id, the values and all that they hold, at any depth, but for the insides of what is not copied."""
    found: dict[int, object] = {}
    waiting = list(values)
    while waiting:
        if id(part := waiting.pop()) not in found and not isinstance(part, int | float | str):
            found[id(part)] = part
            if not _is_shared(part) and not isinstance(part, _Rng):
                waiting += gc.get_referents(part)
    return found


def _is_shared(part: object) -> bool:
    """Whether it is made to be shared: a callback, a table, or a source of random numbers that cannot be branched."""
    if isinstance(part, np.ndarray):
        return isinstance(part, np.memmap) or not part.flags.writeable
    if isinstance(part, _Rng):
        return isinstance(part, random.SystemRandom) or any(part is rng for rng in _GLOBAL_RNGS)
    is_rng = isinstance(part, np.random.BitGenerator | np.random.SeedSequence) or type(part).__name__ == "Generator"
    return is_rng or callable(part) or isinstance(part, BaseProxy | types.ModuleType | logging.Logger)


def _branch(rng: _Rng, place: tuple[int, int]) -> object:
    """A generator with numbers of its own. With plain copies, every env would draw the same episodes."""
    seed = np.random.SeedSequence([int(copy.deepcopy(rng).random() * 2**53), *place])
    if isinstance(rng, np.random.Generator):
        return np.random.default_rng(seed)
    return type(rng)(int(seed.generate_state(1)[0]))
