"""gymnax's envs, MinAtar's games among them, as compiled envs."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import sys
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from flowrl.envs.compiled.protocol import JaxEnv
from flowrl.envs.spaces import Space
from flowrl.errors import ConfigError, suggest
from flowrl.trees import Tree

if TYPE_CHECKING:
    import jax

PREFIX = "gymnax/"
_OWN_LIMIT = "max_steps_in_episode"
_NEVER = 2**31 - 1
_FINITE_HORIZON = ("DiscountingChain-bsuite",)
"""These observe how near their limit is, so it is part of the task, and reaching it is a termination."""


class GymnaxTask:
    """Makes the env that `gymnax/<its id>` names."""

    def __init__(self, env_id: str) -> None:
        gymnax = _import_gymnax()
        self.id = env_id
        if env_id.removeprefix(PREFIX) not in gymnax.registered_envs:
            known = [PREFIX + name for name in gymnax.registered_envs]
            raise ConfigError(f"unknown env {env_id!r}; {suggest(env_id, known)}")

    def __call__(self, **kwargs: object) -> JaxEnv:
        return GymnaxEnv(self.id.removeprefix(PREFIX), kwargs)


class GymnaxEnv(JaxEnv):
    """Calls the env's raw step with its own time limit off, since `step` would hide the last observation.

    Each field of the env's `EnvParams` is an attribute. `kwargs` holds those, `max_episode_steps`, and arguments for
    the env's constructor.
    """

    def __init__(self, name: str, kwargs: Mapping[str, Tree]) -> None:
        gymnax = _import_gymnax()
        env, params = gymnax.make(name)
        arguments = [name for name in inspect.signature(type(env)).parameters if name not in ("args", "kwargs")]
        if for_constructor := {key: kwargs[key] for key in arguments if key in kwargs}:
            env, params = gymnax.make(name, **for_constructor)
        fields = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
        known = [*arguments, *fields, "max_episode_steps"]
        for key, value in kwargs.items():
            if key not in known:
                raise TypeError(f"it has no parameter {key!r}; {suggest(key, known)}")
            if key in fields:
                fields[key] = _like(key, fields[key], value)
        self._env, self._params = env, params.replace(**fields)
        self.observation_space = _as_gymnasium(env.observation_space(self._params))
        if name.endswith("-MinAtar"):  # Its floats are all 0 or 1, and as bytes take a quarter of the memory.
            self.observation_space = gym.spaces.Box(0, 1, self.observation_space.shape, np.uint8)
        self.action_space = _as_gymnasium(env.action_space(self._params))
        self.max_episode_steps = kwargs.get("max_episode_steps", int(fields.pop(_OWN_LIMIT)))
        if name not in _FINITE_HORIZON:
            self._params = self._params.replace(**{_OWN_LIMIT: _NEVER})
        self._fields = tuple(fields)
        vars(self).update(fields)

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        with _quietly():
            obs, state = self._env.reset_env(key, self._current_params())
        return state, self._shaped(obs)

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Tree, Tree, Tree, Tree, Mapping[str, Tree]]:
        with _quietly():
            obs, state, reward, terminated, info = self._env.step_env(key, state, action, self._current_params())
        return state, self._shaped(obs), reward, terminated, info

    def _current_params(self) -> object:
        return self._params.replace(**{name: vars(self)[name] for name in self._fields})

    def _shaped(self, obs: jax.Array) -> jax.Array:
        """Some of them leave out an axis of length 1 that their space has."""
        from flowrl.envs.compiled.traced import dtype_of

        return obs.reshape(self.observation_space.shape).astype(dtype_of(self.observation_space))


def _import_gymnax() -> ModuleType:
    """It imports seaborn to draw one env, which takes longer than loading JAX. So that waits until it is used."""
    if "gymnax" in sys.modules or "seaborn" in sys.modules:
        return importlib.import_module("gymnax")
    sys.modules["seaborn"] = _ImportedOnUse("seaborn")
    try:
        return importlib.import_module("gymnax")
    finally:
        del sys.modules["seaborn"]


class _ImportedOnUse(ModuleType):
    def __getattr__(self, name: str) -> object:
        if sys.modules.get(self.__name__) is self:
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


def _quietly() -> warnings.catch_warnings[None]:
    """JAX warns of casts in gymnax's own code, which the user can do nothing about."""
    return warnings.catch_warnings(action="ignore")


def _like(name: str, default: Tree, value: Tree) -> Tree:
    """A float stays a float when it is given as `g: 9`, so that it is still traced."""
    if np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"its parameter {name!r} takes a number, not {value!r}")
    if isinstance(default, float):
        return float(value)
    return value if np.ndim(value) == 0 else np.asarray(value, np.asarray(default).dtype)


def _as_gymnasium(space: Any) -> Space:
    from gymnax.environments import spaces

    if isinstance(space, spaces.Discrete):
        return gym.spaces.Discrete(int(space.n))
    shape, dtype = tuple(np.atleast_1d(space.shape).astype(int).tolist()), np.dtype(space.dtype)
    low, high = (np.broadcast_to(np.asarray(bound, dtype), shape) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, shape, dtype.type)
