"""Compiled envs whose every value is known."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import flowrl


class Counter(flowrl.JaxEnv):
    """Observes [steps so far, episode length], and step k pays k. It terminates at its length, if that comes first."""

    observation_space = gym.spaces.Box(0, 1000, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=5.0, max_episode_steps=None):
        self.length, self.max_episode_steps = length, max_episode_steps

    def reset(self, key):
        obs = jnp.array([0, self.length], jnp.float32)
        return obs, obs

    def step(self, key, state, action):
        state = state.at[0].add(1)
        return state, state, state[0], state[0] == state[1], {"cost": 10 * state[0]}


class ThreeOrFive(Counter):
    """Episodes either terminate after 3 steps, or are truncated after 5."""

    def __init__(self):
        self.max_episode_steps = 5

    def reset(self, key):
        obs = jnp.array([0, 3 + 2 * (jax.random.key_data(key)[0] % 2)], jnp.float32)
        return obs, obs

    def step(self, key, state, action):
        state, obs, reward, ended, info = super().step(key, state, action)
        return state, obs, reward, ended & (state[1] == 3), info


class ThreeOrFiveWithBox(ThreeOrFive):
    action_space = gym.spaces.Box(0, 1, (1,))


class Keys(flowrl.JaxEnv):
    """Observes the key that it was given. An episode has three steps."""

    observation_space = gym.spaces.Box(0, 2**32 - 1, (2,), np.uint32)
    action_space = gym.spaces.Discrete(2)
    max_episode_steps = 3

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, key):
        return (), jax.random.key_data(key)

    def step(self, key, state, action):
        return (), jax.random.key_data(key), self.pay, False, {}


def changed(step=None, reset=None, base=Counter, **attributes):
    """A counter named `Changed`, whose results pass through `step(self, *results)` and `reset(self, *results)`."""
    methods = {}
    if step is not None:
        methods["step"] = lambda self, *arguments: step(self, *base.step(self, *arguments))
    if reset is not None:
        methods["reset"] = lambda self, key: reset(self, *base.reset(self, key))
    return type("Changed", (base,), methods | attributes)
