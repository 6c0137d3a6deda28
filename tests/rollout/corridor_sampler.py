"""A sampler that flowrl does not have, in one file: it computes all its envs as arrays, and calls no env's `step`."""

import gymnasium as gym
import numpy as np

from flowrl import RolloutWorkers
from flowrl.envs.layout import Layout
from flowrl.rollout.samplers.rows import Rows
from flowrl.rollout.samplers.single_agent import SingleAgentSampler


class Corridor(gym.Env):
    """Only gives the spaces. An observation is [steps so far, the episode's length], and a step pays its number."""

    observation_space = gym.spaces.Box(0, 100, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)


class CorridorSampler(SingleAgentSampler):
    length = 5

    def start(self):
        self._layout = Layout(Corridor.observation_space)

    def reset(self, seed):
        super().reset(seed)
        self._obs = np.tile(np.float32([0, self.length]), (self._count, 1))

    def set_env_params(self, params):
        vars(self).update(params)

    def close(self):
        pass

    def _fill(self, length, greedy):
        rows, policy, chosen = Rows(length, self._layout, self._obs, None, self._is_first), self._policy, []
        for t in range(length):
            chosen.append(policy.runner.act(policy.loaded, rows.obs[t], levels=policy.levels, greedy=greedy)[0])
            steps, end = rows.obs[t].T
            rows.valid[t], rows.is_first[t + 1], rows.terminated[t] = steps < end, steps == end, steps + 1 == end
            rows.obs[t + 1] = np.where(rows.valid[t], [steps + 1, end], [[0], [self.length]]).T
            rows.reward[t] = rows.obs[t + 1, :, 0]
        rows.chosen = {name: np.array([row[name] for row in chosen]) for name in chosen[0]}
        self._obs, self._is_first = rows.obs[-1], rows.is_first[-1]
        return rows


class CorridorWorkers(RolloutWorkers):
    def sampler_factory(self):
        return CorridorSampler
