"""The kinds of thing that envs are made from. A new kind is a subclass of `EnvSource` and a line in `source_of`."""

from __future__ import annotations

import abc
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from flowrl.envs.interfaces import EnvKwargs
from flowrl.envs.mask_method import METHOD
from flowrl.envs.notices import Notices
from flowrl.envs.suites.atari import is_atari, make_atari
from flowrl.envs.suites.envpool import PoolTask
from flowrl.envs.validation.sharing import own_kwargs

# The vector forms of the JAX envs reset all copies' steps together.
_UNSAFE_NATIVE_NAMESPACES = ("phys2d", "tabular")


class EnvRequest(NamedTuple):
    """Which copy of an env to make, and with what. A vector env has no `env_index`."""

    kwargs: EnvKwargs
    notices: Notices
    worker_index: int
    env_index: int | None = None

    def arguments_for(self, function: object) -> dict[str, Any]:
        """A copy of `kwargs`, and those of the indices that the function has parameters for."""
        indices = {"worker_index": self.worker_index, "env_index": self.env_index}
        taken = {name: index for name, index in indices.items() if index is not None and _takes(function, name)}
        return {**taken, **self.own(self.kwargs)}

    def own(self, kwargs: EnvKwargs) -> EnvKwargs:
        return own_kwargs(kwargs, (self.worker_index, self.env_index or 0), self.notices)


class EnvSource(abc.ABC):
    """Makes bare envs. `EnvFactory` checks and wraps them.

    Attributes:
        only_vector: Whether the env comes only as a vector env.
        may_have_many_agents: Whether an env must be made to find that out.
    """

    only_vector: bool
    may_have_many_agents = False

    @abc.abstractmethod
    def single(self, request: EnvRequest) -> object: ...

    @abc.abstractmethod
    def vector(self, count: int, request: EnvRequest) -> object: ...

    def has_native_vector(self, kwargs: EnvKwargs) -> bool:
        """Whether `vector` gives envs that behave as those of `single` do."""
        return False

    def settings(self, kwargs: EnvKwargs) -> EnvKwargs:
        """All that the env is made with."""
        return kwargs

    def is_breakout(self, kwargs: EnvKwargs) -> bool:
        return False


def source_of(maker: EnvSpec | Callable[..., object]) -> EnvSource:
    if isinstance(maker, EnvSpec):
        return _Atari(maker) if is_atari(maker) else _Registered(maker)
    return _Function(maker)


class _Function(EnvSource):
    may_have_many_agents = True

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self.only_vector = _takes(function, "num_envs")

    def single(self, request: EnvRequest) -> object:
        return self._function(**request.arguments_for(self._function))

    def vector(self, count: int, request: EnvRequest) -> object:
        return self._function(num_envs=count, **request.arguments_for(self._function))

    def is_breakout(self, kwargs: EnvKwargs) -> bool:
        return isinstance(self._function, PoolTask) and self._function.id.startswith("envpool/Breakout-")


class _Registered(EnvSource):
    def __init__(self, spec: EnvSpec) -> None:
        self._spec = spec
        self.only_vector = spec.entry_point is None or is_atari(spec)

    def single(self, request: EnvRequest) -> object:
        wrappers = tuple(
            dataclasses.replace(wrapper, kwargs=wrapper.kwargs and dict(request.own(wrapper.kwargs)))
            for wrapper in self._spec.additional_wrappers
        )
        spec = dataclasses.replace(self._spec, additional_wrappers=wrappers)
        return gym.make(spec, **{"disable_env_checker": True, **request.arguments_for(_load(spec.entry_point))})

    def vector(self, count: int, request: EnvRequest) -> object:
        arguments = request.arguments_for(_load(self._spec.vector_entry_point))
        return gym.make_vec(self._spec, count, "vector_entry_point", **arguments)

    def has_native_vector(self, kwargs: EnvKwargs) -> bool:
        spec = self._spec
        if spec.vector_entry_point is None or spec.additional_wrappers or spec.namespace in _UNSAFE_NATIVE_NAMESPACES:
            return False
        single, vector = _load(spec.entry_point), _load(spec.vector_entry_point)
        if hasattr(single, METHOD) and not hasattr(vector, METHOD):
            return False
        # A variant of one of Gymnasium's ids inherits a vector env that knows neither its class nor "no limit".
        limit = kwargs.get("max_episode_steps", spec.max_episode_steps)
        return not _is_gymnasiums(vector) or (_is_gymnasiums(single) and limit not in (None, -1))

    def settings(self, kwargs: EnvKwargs) -> EnvKwargs:
        return {**self._spec.kwargs, **kwargs}


class _Atari(_Registered):
    def vector(self, count: int, request: EnvRequest) -> object:
        return make_atari(self._spec, count, request.kwargs, request.notices)

    def is_breakout(self, kwargs: EnvKwargs) -> bool:
        return self.settings(kwargs).get("game") == "breakout"


def _load(entry_point: object) -> object:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _is_gymnasiums(maker: object) -> bool:
    return str(getattr(maker, "__module__", "")).partition(".")[0] == "gymnasium"


def _takes(function: object, parameter: str) -> bool:
    try:
        return callable(function) and parameter in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
