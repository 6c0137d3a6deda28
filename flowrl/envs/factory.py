"""Says which env to make, in a form that can be sent to workers."""

from __future__ import annotations

import functools
import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from flowrl.envs.gymnasium_vector import GymnasiumVector
from flowrl.envs.importing import import_module, import_object
from flowrl.envs.vector import EnvList, VectorEnv
from flowrl.errors import ConfigError, suggest

# The vector forms of the JAX envs reset all copies' steps together, and ALE's clips rewards.
_UNSAFE_NATIVE_NAMESPACES = ("phys2d", "tabular", "ALE")


class Spaces(NamedTuple):
    """The spaces of one env."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]


class EnvFactory:
    """An env's description. Making one looks the name up, and makes no env.

    Args:
        env: A Gymnasium id, `"module:factory"`, or a class or function that returns an env. One that takes
            `num_envs` must return a Gymnasium vector env, in any autoreset mode.
        kwargs: Passed to the env.
        native_vector: Whether to use an id's own vector env, where it has one.
    """

    def __init__(
        self,
        env: str | EnvSpec | Callable[..., Any],
        *,
        kwargs: Mapping[str, Any] | None = None,
        native_vector: bool = True,
    ) -> None:
        if isinstance(env, gym.Env | gym.vector.VectorEnv):
            raise ConfigError("each worker makes its own envs, so pass an id, a class or a function, not an env")
        self.maker = _look_up(env) if isinstance(env, str) else env
        if not isinstance(self.maker, EnvSpec) and not callable(self.maker):
            raise ConfigError(f"env must be a Gymnasium id, module:factory, a class or a function, not {env!r}")
        self.label = env if isinstance(env, str) else getattr(env, "id", getattr(env, "__name__", "the env"))
        self.kwargs = dict(kwargs or {})
        if "num_envs" in self.kwargs:
            raise ConfigError(f"{self.label}: num_envs cannot be among an env's kwargs; set envs_per_worker instead")
        self.native_vector = native_vector

    @functools.cached_property
    def spaces(self) -> Spaces:
        """Makes one env, reads its spaces and closes it."""
        try:
            env = self.make(1)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"could not make {self.label}: {type(error).__name__}: {error}") from error
        env.close()
        return Spaces(env.observation_space, env.action_space)

    def make(self, count: int) -> VectorEnv:
        """Makes `count` copies that step together."""
        maker, kwargs = self.maker, self.kwargs
        if isinstance(maker, EnvSpec):
            if self._has_native_vector(maker):
                try:
                    return GymnasiumVector(lambda: gym.make_vec(maker, count, "vector_entry_point", **kwargs))
                except TypeError:  # The ordinary env may take arguments that its vector form lacks.
                    if maker.entry_point is None:
                        raise
            return EnvList(lambda: gym.make(maker, **{"disable_env_checker": True, **kwargs}), count)
        if _takes(maker, "num_envs"):
            return GymnasiumVector(lambda: self._as_vector(maker(num_envs=count, **kwargs), count))
        return EnvList(lambda: maker(**kwargs), count)

    def _as_vector(self, env: Any, count: int) -> gym.vector.VectorEnv[Any, Any, Any]:
        if isinstance(env, gym.vector.VectorEnv) and env.num_envs == count:
            return env
        if hasattr(env, "close"):
            env.close()
        raise ConfigError(f"{self.label} takes num_envs, so it must return a vector env of that many envs")

    def _has_native_vector(self, spec: EnvSpec) -> bool:
        if spec.vector_entry_point is None or spec.entry_point is None:
            return spec.entry_point is None
        return self.native_vector and not spec.additional_wrappers and spec.namespace not in _UNSAFE_NATIVE_NAMESPACES

    def __repr__(self) -> str:
        return str(self.label)


EnvLike: TypeAlias = EnvFactory | str | Callable[..., Any]


def as_factory(env: EnvLike) -> EnvFactory:
    return env if isinstance(env, EnvFactory) else EnvFactory(env)


def _look_up(name: str) -> Any:
    module, _, env_id = name.rpartition(":")
    if module:
        imported = import_module(module)  # Importing may register the id, as in Gymnasium's own module:Id-v0.
        if hasattr(imported, env_id) or (env_id not in gym.registry and not re.search(r"-v\d+$", env_id)):
            return import_object(name)
    if env_id not in gym.registry:
        raise ConfigError(f"unknown env {env_id!r}; {suggest(env_id, _newest_ids())}")
    with warnings.catch_warnings(action="ignore"):
        return gym.spec(env_id)


def _newest_ids() -> list[str]:
    specs = sorted(gym.registry.values(), key=lambda spec: spec.version or 0)
    return list({(spec.namespace, spec.name): spec.id for spec in specs}.values())


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
