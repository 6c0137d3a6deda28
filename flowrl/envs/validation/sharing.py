"""Keeps the copies of an env apart: each is an instance of its own, with arguments of its own."""

from __future__ import annotations

import copy
import random
import weakref
from multiprocessing.managers import BaseProxy
from typing import ClassVar

import numpy as np

from flowrl.envs.interfaces import EnvKwargs
from flowrl.envs.notices import Notices
from flowrl.errors import ConfigError
from flowrl.trees import named_leaves

SAME_INSTANCE = "the same env instance was returned for two copies, so each would step the other's episode"
MAKE_ANEW = "Make a new env in every call, and not only new wrappers around one."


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
    for _, leaf in named_leaves(dict(kwargs)):
        if isinstance(leaf, np.memmap | BaseProxy) or (isinstance(leaf, np.ndarray) and not leaf.flags.writeable):
            copies[id(leaf)] = leaf  # These are made to be shared.
        elif isinstance(leaf, np.random.Generator | np.random.RandomState | random.Random) and any(place):
            copies[id(leaf)] = _branch(leaf, place)
    own = {}
    for name, value in kwargs.items():
        try:
            own[name] = copy.deepcopy(value, copies)
        except Exception as error:
            own[name] = value
            problem = f"the argument {name!r} cannot be copied ({error}), so the envs of one process share it"
            notices.warn(f"shared {name}", problem, "If they change it, make it in the env's __init__.")
    return own


def _branch(rng: np.random.Generator | np.random.RandomState | random.Random, place: tuple[int, int]) -> object:
    """A generator with numbers of its own. With plain copies, every env would draw the same episodes."""
    seed = np.random.SeedSequence([int(copy.deepcopy(rng).random() * 2**53), *place])
    if isinstance(rng, np.random.Generator):
        return np.random.default_rng(seed)
    return type(rng)(int(seed.generate_state(1)[0]))
