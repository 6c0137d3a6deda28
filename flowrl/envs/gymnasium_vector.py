"""Steps a Gymnasium vector env of any autoreset mode."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from flowrl.envs.games import no_attribute
from flowrl.envs.layout import Array, take_rows
from flowrl.envs.masks import MASK_KEY, InfoMasks
from flowrl.envs.vector import VectorEnv
from flowrl.errors import ConfigError
from flowrl.trees import Tree


class GymnasiumVector(VectorEnv):
    """The Gymnasium vector env that `make` returns. It is restarted as a whole."""

    def __init__(self, make: Callable[[], gym.vector.VectorEnv[Any, Any, Any]]) -> None:
        self._make = make
        self._env = env = make()
        self._open = True
        self.count = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self._mode = autoreset_mode(env)
        self.resets_at_once = self._mode != AutoresetMode.NEXT_STEP
        self.masks = InfoMasks(self.action_space, self.count)
        self._info: Mapping[str, Any] = {}
        self._final_obs: Any = None
        self._final_masks: Any = None
        self._attributes: dict[str, Any] = {}
        self._protect_final_steps()

    def reset(self, seed: int, obs: Array) -> None:
        try:
            self._reset(seed, obs)
        except Exception as error:
            self._restart(error, obs)

    def step(self, actions: Tree, obs: Array) -> tuple[Any, Any, Any]:
        self._steps += 1
        self.restarted = ()
        try:
            self.layout.writer(obs)[...], rewards, terminations, truncations, info = self._env.step(actions)
            self._info = info
            if self.masks.current is not None or MASK_KEY in info:
                same_step = self._mode is AutoresetMode.SAME_STEP
                self._read_masks(info, range(self.count), None if same_step else terminations | truncations)
            if self._mode is AutoresetMode.SAME_STEP:
                self._final_obs, self._info = info.get("final_obs"), info.get("final_info", {})
            elif self._mode is AutoresetMode.DISABLED and (ended := terminations | truncations).any():
                # The reset may write to the arrays that the step returned.
                self._final_obs = obs.copy()
                rewards, terminations, truncations = rewards.copy(), terminations.copy(), truncations.copy()
                self._reset_ended(ended, obs)
        except Exception as error:
            self._restart(error, obs)
            self.restarted = tuple(range(self.count))
            return np.zeros(self.count), np.zeros(self.count, bool), np.zeros(self.count, bool)
        return rewards, terminations, truncations

    def final_obs(self, index: int) -> Array:
        if self._mode is AutoresetMode.DISABLED:
            return np.array(self._final_obs[index])
        return self.layout.pack(part_of_one(self._final_obs, index))

    def final_mask(self, index: int) -> Array:
        if self._mode is AutoresetMode.DISABLED:
            return np.array(self._final_masks[index])
        return self.masks.parse(_mask_of_one(self._info, index), final=True)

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

    def _reset(self, seed: int, obs: Array) -> None:
        self.layout.writer(obs)[...], info = self._env.reset(seed=seed)
        self._read_masks(info, range(self.count))

    def _reset_ended(self, ended: Array, obs: Array) -> None:
        self._final_masks = copy.copy(self.masks.current)
        first, info = self._env.reset(options={"reset_mask": ended})
        self.layout.writer(obs)[ended] = take_rows(first, ended)
        self._read_masks(info, np.flatnonzero(ended).tolist())

    def _read_masks(self, info: Mapping[str, Any], envs: Sequence[int], final: Array | None = None) -> None:
        masks = info.get(MASK_KEY)
        everyone = len(envs) == self.count and np.all(info.get(f"_{MASK_KEY}", True))
        if everyone and isinstance(masks, np.ndarray) and masks.dtype != object:
            self.masks.read_batch(masks)
            return
        for index in envs:
            self.masks.read(index, _mask_of_one(info, index), final=final is not None and final[index])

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
            self._reset(seed, obs)

        self._recover("the vector env", error, restart)


class _CopyFinalStep(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs, info = copy.deepcopy(obs), {k: v.copy() if type(v) is np.ndarray else v for k, v in info.items()}
            if MASK_KEY in info:
                info[MASK_KEY] = copy.deepcopy(info[MASK_KEY])
        return obs, reward, terminated, truncated, info


def autoreset_mode(env: gym.vector.VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # Some envs overwrite a class's shared metadata, so the attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _mask_of_one(info: Mapping[str, Any], index: int) -> Tree:
    return _info_of_one(info, index, [MASK_KEY]).get(MASK_KEY)


def _info_of_one(info: Mapping[Any, Any], index: int, keys: Sequence[Any]) -> dict[Any, Any]:
    """A vector env's info holds an array or a further dict for each key, and under `_key` who has that key."""
    present = [key for key in keys if key in info and (f"_{key}" not in info or info[f"_{key}"][index])]
    return {key: part_of_one(info[key], index) for key in present}


def part_of_one(value: Any, index: int) -> Any:
    """A copy of one env's share of something that a vector env returned."""
    if isinstance(value, Mapping):
        flags = {f"_{key}" for key in value}
        return _info_of_one(value, index, [key for key in value if key not in flags])
    if isinstance(value, tuple):
        return tuple(part_of_one(part, index) for part in value)
    return None if value is None else copy.deepcopy(value[index])
