"""Adds the previous action and reward to observations, for policies with memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import gymnasium as gym
import numpy as np

from flowrl.envs.interfaces import Info
from flowrl.envs.spaces import LeafSpace, Space, bounds, choice_sizes, map_space, middle_and_half_range
from flowrl.envs.vector import Outcomes, VectorEnv
from flowrl.errors import ConfigError
from flowrl.trees import Array, Tree, named_leaves

ACTION_KEY, REWARD_KEY, OBS_KEY = "previous_action", "previous_reward", "obs"


def as_parts(space: Space) -> Mapping[str, Space]:
    """The keys of an observation that is to get more. One that is no Dict goes under `obs`."""
    return space.spaces if isinstance(space, gym.spaces.Dict) else {OBS_KEY: space}


class Previous:
    """How the previous action and reward are put in an observation, in training and in an exported policy.

    Attributes:
        observation_space: The env's, with the two keys added.
        size: The length of an encoded action.
    """

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._is_dict = isinstance(observation_space, gym.spaces.Dict)
        parts = as_parts(observation_space)
        if taken := parts.keys() & {ACTION_KEY, REWARD_KEY}:
            raise ConfigError(f"observe_previous: the env's observations already have {min(taken)!r}; turn it off")
        self._action_space = action_space
        self._codes = map_space(lambda leaf: _OneHot(leaf) if choice_sizes(leaf) else _Scaled(leaf), action_space)
        self.size: int = sum(code.size for _, code in named_leaves(self._codes))
        added = {ACTION_KEY: self.size, REWARD_KEY: 1}
        self.observation_space = gym.spaces.Dict(
            {**parts, **{key: gym.spaces.Box(-np.inf, np.inf, (size,), np.float32) for key, size in added.items()}}
        )

    def encode(self, actions: Tree) -> Array:
        """The env's own actions, for some envs, as [envs, size]."""
        if not isinstance(self._codes, dict | tuple):
            encoded: Array = self._codes(actions)
            return encoded
        parts = map_space(lambda _, code, leaf: code(leaf), self._action_space, self._codes, actions)
        return np.concatenate([part for _, part in named_leaves(parts)], axis=1)

    def add(self, obs: Tree, action: Array, reward: Array) -> dict[str, Tree]:
        """Observations with an encoded action and a reward, which has a last axis of length 1."""
        return {**(obs if self._is_dict else {OBS_KEY: obs}), ACTION_KEY: action, REWARD_KEY: reward}


class _OneHot:
    def __init__(self, space: LeafSpace) -> None:
        sizes = choice_sizes(space)
        first = np.broadcast_to(np.ravel(bounds(space)[0]), len(sizes))
        self.size = sum(sizes)
        self._choice = np.repeat(np.arange(len(sizes)), sizes)
        self._option = np.concatenate([int(start) + np.arange(size) for start, size in zip(first, sizes, strict=True)])

    def __call__(self, actions: Array) -> Array:
        chosen: Array = actions.reshape(len(actions), -1)[:, self._choice] == self._option
        return chosen.astype(np.float32)


class _Scaled:
    def __init__(self, space: gym.spaces.Box) -> None:
        low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        self.size = len(low)
        self._middle, half_range = middle_and_half_range(low, high)
        self._half_range = np.where(half_range > 0, half_range, 1.0)

    def __call__(self, actions: Array) -> Array:
        scaled: Array = (actions.reshape(len(actions), -1) - self._middle) / self._half_range
        return scaled.astype(np.float32)


class ObservePrevious(VectorEnv):
    """Envs whose observations also hold the action and reward that led to them. Both are 0 in an episode's first."""

    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        self._previous = Previous(env.observation_space, env.action_space)
        self.count, self.resets_at_once, self.masks = env.count, env.resets_at_once, env.masks
        self.infos = env.infos
        self.observation_space, self.action_space = self._previous.observation_space, env.action_space
        self._obs = env.layout.zeros(env.count)
        self._obs_tree = env.layout.view(self._obs)
        self._action = np.zeros((env.count, self._previous.size), np.float32)
        self._reward = np.zeros((env.count, 1), np.float32)
        self._resetting = np.zeros(env.count, bool)  # The next step of these only resets them.

    def reset(self, seed: int, obs: Array) -> None:
        self._env.reset(seed, self._obs)
        self._resetting[:] = False
        self._write(obs, np.ones(self.count, bool))

    def step(self, actions: Tree, obs: Array) -> Outcomes:
        self._action = self._previous.encode(actions)  # Before the step, since some envs write to their action.
        rewards, terminations, truncations = self._env.step(actions, self._obs)
        self._reward[:, 0], self.restarted = rewards, self._env.restarted
        ended = np.logical_or(terminations, truncations)
        if self.resets_at_once:
            first = ended
        else:
            first, self._resetting = self._resetting, ended > self._resetting
        for index in self.restarted:
            first[index] = True
        self._write(obs, first)
        return rewards, terminations, truncations

    def final_obs(self, index: int) -> Array:
        own = self._env.layout.view(self._env.final_obs(index))
        return self.layout.pack(self._previous.add(own, self._action[index], self._reward[index]))

    def final_mask(self, index: int) -> Array:
        return self._env.final_mask(index)

    def final_info(self, index: int, keys: Sequence[str]) -> Info:
        return self._env.final_info(index, keys)

    def set_attribute(self, name: str, value: object) -> None:
        self._env.set_attribute(name, value)

    def close(self) -> None:
        self._env.close()

    def _write(self, obs: Array, first: Array) -> None:
        action, reward = np.where(first[:, None], 0, self._action), np.where(first[:, None], 0, self._reward)
        self.layout.writer(obs)[...] = self._previous.add(self._obs_tree, action, reward)
