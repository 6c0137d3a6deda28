"""Steps a Gymnasium vector env of any autoreset mode."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from flowrl.envs.vector import Array, VectorEnv, no_attribute
from flowrl.errors import ConfigError


class GymnasiumVector(VectorEnv):
    """The Gymnasium vector env that `make` returns. It is restarted as a whole."""

    def __init__(self, make: Callable[[], gym.vector.VectorEnv[Any, Any, Any]]) -> None:
        self._make = make
        self._env = env = make()
        self._open = True
        self.count = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        # Some envs overwrite a class's shared metadata, so the attribute comes first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.resets_at_once = self._mode != AutoresetMode.NEXT_STEP
        self._info: Mapping[str, Any] = {}
        self._final_obs: Any = None
        self._attributes: dict[str, Any] = {}
        self._protect_final_steps()

    def reset(self, seed: int, obs: Array) -> None:
        try:
            obs[...], _ = self._env.reset(seed=seed)
        except Exception as error:
            self._restart(error, obs)

    def step(self, actions: Array, obs: Array) -> tuple[Any, Any, Any]:
        self._steps += 1
        self.restarted = ()
        try:
            obs[...], rewards, terminations, truncations, self._info = self._env.step(actions)
            if self._mode is AutoresetMode.SAME_STEP:
                self._final_obs = self._info.get("final_obs")
                self._info = self._info.get("final_info", {})
            elif self._mode is AutoresetMode.DISABLED and (ended := terminations | truncations).any():
                # The reset may write to the arrays that the step returned.
                self._final_obs = obs.copy()
                rewards, terminations, truncations = rewards.copy(), terminations.copy(), truncations.copy()
                obs[ended] = self._env.reset(options={"reset_mask": ended})[0][ended]
        except Exception as error:
            self._restart(error, obs)
            self.restarted = tuple(range(self.count))
            return np.zeros(self.count), np.zeros(self.count, bool), np.zeros(self.count, bool)
        return rewards, terminations, truncations

    def final_obs(self, index: int) -> Any:
        return self._final_obs[index]

    def final_info(self, index: int, keys: Sequence[str]) -> dict[str, Any]:
        return _info_of_one(self._info, index, keys)

    def set_attribute(self, name: str, value: Any) -> None:
        env: Any = self._env
        while name not in vars(env) and isinstance(env, gym.vector.VectorWrapper):
            env = env.env
        if isinstance(env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
            if not all(env.call("has_wrapper_attr", name)):
                raise ConfigError(f"set_env_params: the envs in this {type(env).__name__} have no attribute {name!r}")
            env.set_attr(name, [copy.deepcopy(value) for _ in range(self.count)])
        elif hasattr(env, name):
            setattr(env, name, copy.deepcopy(value))
        else:
            raise no_attribute(env, name)
        self._attributes[name] = value

    def close(self) -> None:
        if self._open:
            self._open = False
            self._env.close()

    def _protect_final_steps(self) -> None:
        """`SyncVectorEnv` resets an env before it copies the final observation, which the env may overwrite."""
        env = self._env.unwrapped
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env, gym.vector.SyncVectorEnv):
            env.envs = [_CopyFinalStep(one) for one in env.envs]

    def _restart(self, error: Exception, obs: Array) -> None:
        def restart(seed: int) -> None:
            with contextlib.suppress(Exception):  # A broken env may fail to close, too.
                self.close()
            self._env, self._open = self._make(), True
            self._protect_final_steps()
            for name, value in self._attributes.items():
                self.set_attribute(name, value)
            obs[...], _ = self._env.reset(seed=seed)

        self._recover("the vector env", error, restart)


class _CopyFinalStep(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs, info = copy.deepcopy(obs), {k: v.copy() if type(v) is np.ndarray else v for k, v in info.items()}
        return obs, reward, terminated, truncated, info


def _info_of_one(info: Mapping[str, Any], index: int, keys: Sequence[str]) -> dict[str, Any]:
    """A vector env's info holds an array or a further dict for each key, and under `_key` who has that key."""
    own = {}
    for key in keys:
        if key in info and (f"_{key}" not in info or info[f"_{key}"][index]):
            if isinstance(value := info[key], Mapping):
                inner = [name for name in value if not (name.startswith("_") and name[1:] in value)]
                own[key] = _info_of_one(value, index, inner)
            else:
                own[key] = copy.deepcopy(value[index])
    return own
