"""The kinds of thing that envs are made from. A new kind is a subclass of `EnvSource` and a line in `source_of`."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from flowrl.dataflow.failure import describe
from flowrl.envs.compiled.gymnasium_view import GymnasiumView
from flowrl.envs.compiled.protocol import JaxEnv
from flowrl.envs.importing import import_object, import_path
from flowrl.envs.interfaces import EnvKwargs, is_multi_agent
from flowrl.envs.mask_method import METHOD
from flowrl.envs.notices import Notices
from flowrl.envs.suites.atari import is_atari, make_atari
from flowrl.envs.suites.envpool import PoolTask
from flowrl.envs.validation.sharing import own_kwargs
from flowrl.errors import ConfigError, quoted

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


class NamedWrapper(NamedTuple):
    """A class or function that takes an env and returns one, and its `module:name` if it has one."""

    function: Callable[..., object]
    path: str | None

    @classmethod
    def of(cls, given: object) -> NamedWrapper:
        """Raises `ConfigError` unless it is given a callable, or the name of one."""
        if isinstance(given, str) and ":" not in given:
            raise ConfigError(f"wrappers: write {given!r} as module:name, as in gymnasium.wrappers:FlattenObservation")
        try:
            function = import_object(given) if isinstance(given, str) else given
        except ConfigError as error:
            raise ConfigError(f"wrappers: {error}") from None
        if not callable(function):
            raise ConfigError(f"wrappers: {quoted(given)} is not a class or a function that takes an env")
        wrapper = cls(function, given if isinstance(given, str) else import_path(given))
        if needed := _required(function)[1:]:
            raise ConfigError(
                f"wrappers: {wrapper} is given only the env, but also needs {', '.join(needed)}; "
                "name a function of your own that takes the env and passes the rest"
            )
        return wrapper

    def __str__(self) -> str:
        return self.path or str(getattr(self.function, "__name__", quoted(self.function)))


def source_of(maker: EnvSpec | Callable[..., object], wrappers: Sequence[NamedWrapper] = ()) -> EnvSource:
    if wrappers:
        return _Wrapped(source_of(maker), wrappers)
    if isinstance(maker, EnvSpec):
        return _Atari(maker) if is_atari(maker) else _Registered(maker)
    return _Function(maker)


class _Function(EnvSource):
    may_have_many_agents = True

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self.only_vector = _takes(function, "num_envs")

    def single(self, request: EnvRequest) -> object:
        env = self._function(**request.arguments_for(self._function))
        if not isinstance(env, JaxEnv):
            return env
        if _takes(self._function, "env_index"):
            raise ConfigError(
                f"{request.notices.label} takes env_index, but all of a worker's copies of a JaxEnv are one object; "
                "let reset() draw what sets them apart from its key"
            )
        return GymnasiumView(env, request.notices.label)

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


class _Wrapped(EnvSource):
    """Another source's envs inside wrappers. It has no native vector env, which those could not reach into."""

    may_have_many_agents = True

    def __init__(self, inner: EnvSource, wrappers: Sequence[NamedWrapper]) -> None:
        self._inner, self._wrappers = inner, wrappers
        self.only_vector = inner.only_vector

    def single(self, request: EnvRequest) -> object:
        return self._wrap(self._inner.single(request), request.notices.label)

    def vector(self, count: int, request: EnvRequest) -> object:
        return self._wrap(self._inner.vector(count, request), request.notices.label)

    def settings(self, kwargs: EnvKwargs) -> EnvKwargs:
        return self._inner.settings(kwargs)

    def is_breakout(self, kwargs: EnvKwargs) -> bool:
        return self._inner.is_breakout(kwargs)

    def _wrap(self, env: object, label: str) -> object:
        try:
            for wrapper in self._wrappers:
                env = self._apply(wrapper, env, f"the wrapper {wrapper} cannot wrap {label}")
        except BaseException:
            with contextlib.suppress(Exception):
                getattr(env, "close", lambda: None)()
            raise
        return env

    def _apply(self, wrapper: NamedWrapper, env: object, problem: str) -> object:
        if self.only_vector:
            problem += ", which comes only as a vector env and so takes those of gymnasium.wrappers.vector"
        if isinstance(function := wrapper.function, type):  # Not all of them check what they are given.
            if issubclass(function, gym.Wrapper) and not isinstance(env, gym.Env):
                raise ConfigError(f"{problem}: it is for one env with one agent")
            if issubclass(function, gym.vector.VectorWrapper) and not self.only_vector:
                raise ConfigError(f"{problem}: it is for vector envs; name the wrapper for one env")
        try:
            wrapped = function(env)
        except Exception as error:
            raise ConfigError(f"{problem}: it raised {describe(error)}") from error
        is_single = isinstance(wrapped, gym.Env) or is_multi_agent(wrapped)
        if not (isinstance(wrapped, gym.vector.VectorEnv) if self.only_vector else is_single):
            raise ConfigError(f"{problem}: it must return the wrapped env, but returned {quoted(wrapped)}")
        return wrapped


def _required(function: Callable[..., object]) -> list[str]:
    """The parameters that have no default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some compiled callables have no signature.
        return []
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return [one.name for one in named if one.default is one.empty]


def _load(entry_point: object) -> object:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _is_gymnasiums(maker: object) -> bool:
    return str(getattr(maker, "__module__", "")).partition(".")[0] == "gymnasium"


def _takes(function: object, parameter: str) -> bool:
    try:
        return callable(function) and parameter in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
