"""Envs so small that their values can be worked out by hand, each of which isolates one part of an algorithm."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import ClassVar, SupportsInt

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray


class Probe(gym.Env[NDArray[np.float32], np.int64]):
    """Two actions, and one of two states, observed as [-1] or [1]. By default an episode is one step."""

    starts: ClassVar[tuple[int, ...]] = (0,)
    best_actions: ClassVar[Mapping[int, int]] = {}
    suspect: ClassVar[str]
    """Where to look when an algorithm passes the probes before this one, and fails this one."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    @staticmethod
    def values(gamma: float) -> dict[int, float]:
        """Each state's value under the best policy."""
        raise NotImplementedError

    @staticmethod
    def observe(state: int) -> NDArray[np.float32]:
        return np.array([2 * state - 1], np.float32)

    def move(self, action: int) -> tuple[float, bool, bool]:
        """Updates `state`, and returns the reward and whether the episode is terminated or truncated."""
        raise NotImplementedError

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[NDArray[np.float32], dict[str, object]]:
        super().reset(seed=seed)
        self.state = self.starts[self.np_random.integers(len(self.starts))]
        return self.observe(self.state), {}

    def step(self, action: SupportsInt) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, object]]:
        reward, terminated, truncated = self.move(int(action))
        return self.observe(self.state), reward, terminated, truncated, {}


class ConstantReward(Probe):
    """One step, which pays 1."""

    suspect = "the value loss, the optimizer, or bootstrapping past a termination"

    @staticmethod
    def values(gamma: float) -> dict[int, float]:
        return {0: 1.0}

    def move(self, action: int) -> tuple[float, bool, bool]:
        return 1.0, True, False


class ObservedReward(Probe):
    """One step, which pays the observation: -1 or 1."""

    starts = (0, 1)
    suspect = "how observations reach the network, and whether rewards line up with them"

    @staticmethod
    def values(gamma: float) -> dict[int, float]:
        return {0: -1.0, 1: 1.0}

    def move(self, action: int) -> tuple[float, bool, bool]:
        return 2.0 * self.state - 1, True, False


class DelayedReward(Probe):
    """Two steps, of which the second pays 1."""

    suspect = "discounting, and the bootstrap from the next observation"

    @staticmethod
    def values(gamma: float) -> dict[int, float]:
        return {0: gamma, 1: 1.0}

    def move(self, action: int) -> tuple[float, bool, bool]:
        last, self.state = self.state == 1, 1
        return float(last), last, False


class TimeLimit(Probe):
    """Every step pays 1 and none terminates, but a time limit cuts each episode off after one."""

    suspect = "truncation: it must bootstrap from the final observation, unlike termination"

    @staticmethod
    def values(gamma: float) -> dict[int, float]:
        return {0: 1 / (1 - gamma)}

    def move(self, action: int) -> tuple[float, bool, bool]:
        return 1.0, False, True


class BestAction(Probe):
    """One step, in which action 1 pays 1 and action 0 nothing."""

    best_actions: ClassVar[Mapping[int, int]] = {0: 1}
    suspect = "the policy loss and its sign, and whether new weights reach the workers"

    @staticmethod
    def values(gamma: float) -> dict[int, float]:
        return {0: 1.0}

    def move(self, action: int) -> tuple[float, bool, bool]:
        return float(action), True, False


class MatchingAction(Probe):
    """One step, which pays 1 for action 0 after observing -1, and for action 1 after observing 1."""

    starts = (0, 1)
    best_actions: ClassVar[Mapping[int, int]] = {0: 0, 1: 1}
    suspect = "whether actions line up with observations, as after shuffling or replay"

    @staticmethod
    def values(gamma: float) -> dict[int, float]:
        return {0: 1.0, 1: 1.0}

    def move(self, action: int) -> tuple[float, bool, bool]:
        return float(action == self.state), True, False


PROBES: Mapping[str, type[Probe]] = types.MappingProxyType(
    {
        "constant_reward": ConstantReward,
        "observed_reward": ObservedReward,
        "delayed_reward": DelayedReward,
        "time_limit": TimeLimit,
        "best_action": BestAction,
        "matching_action": MatchingAction,
    }
)
"""Tiny envs with known values, by name, each of which tests one part of an algorithm.

Give a probe to a plan as its env, and give the plan to `check_probe`. Run the probes in this order, and investigate the
first that fails. All of them have the observations `[-1]` or `[1]`, and two actions.

| Probe | Episode | True values | Tests |
|---|---|---|---|
| `constant_reward` | One step, which pays 1 | 1 | The value loss and the optimizer |
| `observed_reward` | One step, which pays the observation | -1 and 1 | That rewards line up with observations |
| `delayed_reward` | Two steps, of which the second pays 1 | gamma and 1 | Discounting and bootstrapping |
| `time_limit` | Pays 1 for ever, but is truncated after each step | 1 / (1 - gamma) | That truncation bootstraps |
| `best_action` | One step, in which action 1 pays 1 | 1 | The policy loss, and that weights reach the workers |
| `matching_action` | One step, which pays 1 if the action matches the observation | 1 and 1 | That actions line up |
"""
