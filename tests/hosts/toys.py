"""Envs that only the driver's host has the code of."""

import os
import socket

import gymnasium as gym
import numpy as np


def cartpole():
    return gym.make("CartPole-v1")


class ByHost(gym.Env):
    """Shows 0 and 2 on `node-1`, and 10 and 12 elsewhere. Its reward tells its seed."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.base, self.steps, self.reward = 0 if socket.gethostname() == "node-1" else 10, 0, seed % 2**20
        return np.full(1, self.base, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.base + self.steps % 2 * 2, np.float32), self.reward, False, False, {}


class Reporting(gym.Env):
    """Ends at once, and tells where it runs."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, True, False, {"host": socket.gethostname(), "pid": os.getpid()}
