"""One way to step many envs, over plain envs and Gymnasium vector envs of every autoreset mode."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from flowrl.errors import ConfigError

Array: TypeAlias = NDArray[Any]


class VectorEnv(abc.ABC):
    """Envs that step together and write into the caller's arrays, so that nothing they reuse is kept.

    Attributes:
        resets_at_once: False if the step after an episode's end only resets that env. True if the step that
            ends an episode already writes the next one's first observation; `final_obs` then has the last.
    """

    count: int
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    resets_at_once = False

    @abc.abstractmethod
    def reset(self, seed: int, obs: Array) -> None:
        """Starts a new episode in every env."""

    @abc.abstractmethod
    def step(self, actions: Array, obs: Array) -> tuple[Any, Any, Any]:
        """Writes the observations to `obs`, and returns the rewards, terminations and truncations."""

    @abc.abstractmethod
    def final_info(self, index: int, keys: Sequence[str]) -> dict[str, Any]:
        """Those of `keys` that are in the info of an env whose episode has just ended."""

    def final_obs(self, index: int) -> Any:
        """The last observation of an episode that has just ended, where `resets_at_once`."""
        raise NotImplementedError

    @abc.abstractmethod
    def set_attribute(self, name: str, value: Any) -> None:
        """Sets an attribute that the envs already have."""

    @abc.abstractmethod
    def close(self) -> None: ...


class EnvList(VectorEnv):
    """Ordinary envs in a plain loop, which does less work for each than Gymnasium's `SyncVectorEnv`."""

    def __init__(self, make: Callable[[], Any], count: int) -> None:
        self.count = count
        self._envs: list[gym.Env[Any, Any]] = []
        with contextlib.ExitStack() as made:
            for _ in range(count):
                env = make()
                if isinstance(env, gym.vector.VectorEnv):
                    made.callback(env.close)
                    raise ConfigError("a factory that returns a vector env must take a num_envs argument")
                if not isinstance(env, gym.Env):
                    raise ConfigError(f"an env factory must return a gymnasium.Env, not {type(env).__name__}")
                made.callback(env.close)
                self._envs.append(env)
            self._closing = made.pop_all()
        self.observation_space = self._envs[0].observation_space
        self.action_space = self._envs[0].action_space
        self._ended = [False] * count
        self._infos: list[Mapping[str, Any]] = [{}] * count

    def reset(self, seed: int, obs: Array) -> None:
        for index, env in enumerate(self._envs):
            first, _ = env.reset(seed=seed + index)
            if np.shape(first) != obs.shape[1:]:
                raise ValueError(f"reset() returned shape {np.shape(first)}, but its space has {obs.shape[1:]}")
            obs[index] = first
        self._ended = [False] * self.count

    def step(self, actions: Array, obs: Array) -> tuple[Any, Any, Any]:
        count, ended = self.count, self._ended
        rewards: list[Any] = [0.0] * count
        terminations, truncations = [False] * count, [False] * count
        index = 0
        try:
            for index, (env, action) in enumerate(zip(self._envs, actions, strict=True)):
                if ended[index]:
                    obs[index], _ = env.reset()
                    ended[index] = False
                    continue
                obs[index], rewards[index], terminated, truncated, info = env.step(action)
                if terminated or truncated:
                    terminations[index], truncations[index] = terminated, truncated
                    ended[index], self._infos[index] = True, info
        except Exception as error:
            error.add_note(f"(in env {index} of this worker)")
            raise
        return rewards, terminations, truncations

    def final_info(self, index: int, keys: Sequence[str]) -> dict[str, Any]:
        return {key: self._infos[index][key] for key in keys if key in self._infos[index]}

    def set_attribute(self, name: str, value: Any) -> None:
        for env in self._envs:
            if not env.has_wrapper_attr(name):
                raise _no_attribute(env, name)
            env.set_wrapper_attr(name, value)

    def close(self) -> None:
        self._closing.close()


class GymnasiumVector(VectorEnv):
    """A Gymnasium vector env."""

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any]) -> None:
        self._env = env
        self.count = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        # Some envs overwrite a class's shared metadata, so the attribute comes first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.resets_at_once = self._mode != AutoresetMode.NEXT_STEP
        self._info: Mapping[str, Any] = {}
        self._final_obs: Any = None

    def reset(self, seed: int, obs: Array) -> None:
        obs[...], _ = self._env.reset(seed=seed)

    def step(self, actions: Array, obs: Array) -> tuple[Any, Any, Any]:
        obs[...], rewards, terminations, truncations, self._info = self._env.step(actions)
        if self._mode == AutoresetMode.SAME_STEP:
            self._final_obs = self._info.get("final_obs")
            self._info = self._info.get("final_info", {})
        elif self._mode == AutoresetMode.DISABLED and (ended := terminations | truncations).any():
            self._final_obs = obs.copy()
            rewards, terminations, truncations = rewards.copy(), terminations.copy(), truncations.copy()
            obs[ended] = self._env.reset(options={"reset_mask": ended})[0][ended]
        return rewards, terminations, truncations

    def final_obs(self, index: int) -> Any:
        return self._final_obs[index]

    def final_info(self, index: int, keys: Sequence[str]) -> dict[str, Any]:
        info = self._info
        present = [key for key in keys if key in info and (f"_{key}" not in info or info[f"_{key}"][index])]
        return {key: info[key][index] for key in present}

    def set_attribute(self, name: str, value: Any) -> None:
        env = self._env.unwrapped
        if isinstance(env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
            if not all(env.call("has_wrapper_attr", name)):
                raise _no_attribute(env, name)
            env.set_attr(name, [value] * self.count)
        elif hasattr(env, name):
            setattr(env, name, value)
        else:
            raise _no_attribute(env, name)

    def close(self) -> None:
        self._env.close()


def _no_attribute(env: Any, name: str) -> AttributeError:
    return AttributeError(f"set_env_params: {type(env.unwrapped).__name__} has no attribute {name!r} to set")
