"""Envs that return what a test tells them to."""

import contextlib

import gymnasium as gym
import numpy as np

from flowrl.envs.factory import EnvFactory
from flowrl.envs.remote.host import EnvFailed, EnvHost
from flowrl.envs.remote.multi_agent_host import MultiAgentEnvHost

BOX = gym.spaces.Box(0, 1, (3,))


def zeros(space):
    return gym.vector.utils.iterate(gym.vector.utils.batch_space(space, 1), gym.vector.utils.create_empty_array(space))


class Scripted(gym.Env):
    """Its steps return zeros, but for the parts that are given."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, space=BOX, **parts):
        self.observation_space, self.parts = space, parts

    def reset(self, *, seed=None, options=None):
        return self.parts.get("first", next(zeros(self.observation_space))), {}

    def step(self, action):
        usual = {"obs": next(zeros(self.observation_space)), "reward": 0.0, "terminated": False, "truncated": False}
        return *(self.parts.get(name, value) for name, value in usual.items()), {}


class ScriptedParallel:
    possible_agents = ("only",)

    def __init__(self, **kwargs):
        self.inner = Scripted(**kwargs)

    def observation_space(self, agent):
        return self.inner.observation_space

    def action_space(self, agent):
        return self.inner.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["only"]
        return tuple({"only": part} for part in self.inner.reset())

    def step(self, actions):
        return tuple({"only": part} for part in self.inner.step(0))

    def close(self):
        pass


class ScriptedTurns(ScriptedParallel):
    agent_selection = "only"

    def reset(self, seed=None, options=None):
        self.agents, self.seen = ["only"], (self.inner.reset()[0], 0, False, False, {})

    def last(self):
        return self.seen

    def step(self, action):
        self.agents, self.seen = [] if action is None else ["only"], self.inner.step(0)


def synchronous(mode, env=Scripted):
    def make(num_envs, **kwargs):
        return gym.vector.SyncVectorEnv([lambda: env(**kwargs)] * num_envs, autoreset_mode=mode)

    return make


def step_once(maker, count=2, **kwargs):
    """The first env's observation, reward and flags."""
    with contextlib.closing(EnvFactory(maker, kwargs=kwargs).make(count)) as env:
        obs = env.layout.zeros(count)
        env.reset(0, obs)
        returned = env.step(np.zeros(count, int), obs)
        return obs[0], *(part[0] for part in returned)


def hosted(host, maker, action, **kwargs):
    """The reply to a first step."""
    with contextlib.closing(host(EnvFactory(maker, kwargs=kwargs), (), "envs", 0, 0, 0)) as env:
        reply = env.reset(0)
        reply = reply if isinstance(reply, EnvFailed) else env.step(action)
    if isinstance(reply, EnvFailed):
        raise reply.failure.to_error()
    return reply


def _remote(**kwargs):
    reply = hosted(EnvHost, Scripted, np.zeros(1, int), **kwargs)
    return reply.obs, reply.reward, reply.terminated, reply.truncated


def _multi_agent(maker):
    def step(**kwargs):
        (first,), *_ = hosted(MultiAgentEnvHost, maker, {"only": 0}, **kwargs)
        return first.obs, first.reward, first.terminated, first.truncated

    return step


WAYS = {
    "list": lambda **kwargs: step_once(Scripted, **kwargs),
    **{m.value: lambda m=m, **kwargs: step_once(synchronous(m), **kwargs) for m in gym.vector.AutoresetMode},
    "remote": _remote,
    "parallel": _multi_agent(ScriptedParallel),
    "turns": _multi_agent(ScriptedTurns),
}
"""Each way of stepping, as a function from `Scripted`'s arguments to what its first step gave."""
