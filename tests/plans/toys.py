"""Envs and networks that are small enough to have known answers, and to compile quickly."""

import contextlib
import dataclasses
import itertools
import time
import typing

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flowrl
import flowrl_plans

ON_POLICY = ("ppo", "appo", "impala", "pg", "a2c", "a3c")
Q_LEARNING = ("dqn", "apex", "r2d2")
DETERMINISTIC = ("ddpg", "td3", "apex_ddpg")
CONTINUOUS = (*DETERMINISTIC, "sac")
PLANS = (*ON_POLICY, *Q_LEARNING, *CONTINUOUS)
SYNCHRONOUS = ("ppo", "pg", "a2c", "dqn", "ddpg", "td3", "sac")
VARIANTS = ("pqn", "tqc", "crossq")  # They share the wiring of ppo and sac, and have a test file of their own.
CONFIGS = {name: typing.get_type_hints(getattr(flowrl_plans, name))["config"] for name in (*PLANS, *VARIANTS)}
MODES = ("plain", "NextStep", "SameStep", "Disabled")

# Each plan takes those of these that it has, so that no test depends on a tuned default.
SMALL = {
    "executor": "inline",
    "num_workers": 1,
    "envs_per_worker": 2,
    "fragment_length": 8,
    "normalize_obs": False,
    "normalize_rewards": False,
    "eval_every_updates": 0,
    "num_devices": 1,
    "batch_rows": None,
    "epochs": 1,
    "minibatches": 1,
    "capacity": 4096,
    "warmup_rows": 16,
    "batch_size": 16,
    "updates_per_sample": 1,
    "rows_per_env_step": 1.0,
    "n_step": 3,
    "target_every_updates": 2,
    "target_tau": 1.0,
    "num_shards": 2,
    "max_in_flight": 2,
    "broadcast_every_updates": 1,
}


def settings_for(name, **settings):
    known = {field.name for field in dataclasses.fields(CONFIGS[name])}
    if name == "crossq":
        known -= {"target_every_updates", "target_tau"}
    anywhere = {field.name for config in CONFIGS.values() for field in dataclasses.fields(config)}
    assert settings.keys() <= anywhere, f"no plan has {settings.keys() - anywhere}"
    return {key: value for key, value in {**SMALL, **settings}.items() if key in known}


def make_plan(name, *, network=None, loss=None, optimizer=None, **settings):
    config = CONFIGS[name](**settings_for(name, **settings))
    return getattr(flowrl_plans, name)(config, network=network, loss=loss, optimizer=optimizer)


class Counter(gym.Env):
    """Observes [steps so far, episode length] in one array that it changes in place. Step k pays k."""

    observation_space = gym.spaces.Box(0, 1000, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length, *, truncate=False):
        self.length, self.truncate, self.step_calls = length, truncate, 0
        self.obs = np.array([0, length], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[0] = 0
        return self.obs, {}

    def step(self, action):
        assert self.obs[0] < self.length, "stepped after the episode's end"
        self.step_calls += 1
        self.obs[0] += 1
        ended = bool(self.obs[0] == self.length)
        return self.obs, self.reward(), ended and not self.truncate, ended and self.truncate, {}

    def reward(self):
        return float(self.obs[0])


def spoiled(field):
    """A counter that, if its length is 20, returns a NaN in that field at its seventh step."""

    class Spoiled(Counter):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            if self.step_calls == 7 and self.length == 20:
                obs, reward = (obs * np.nan, reward) if field == "obs" else (obs, np.nan)
            return obs, reward, *rest

    return Spoiled


def counters(mode="plain", lengths=(3, 5), kind=Counter, plan=None):
    """A factory of counters that take turns in their lengths, and the list of those that it has made.

    Those of length 5 are truncated, and the others terminate. They take Box actions if the plan needs those.
    """
    if plan in CONTINUOUS:
        kind = type(kind.__name__, (kind,), {"action_space": gym.spaces.Box(0, 1, (1,))})
    made, turns = [], itertools.cycle(lengths)

    def one():
        length = next(turns)
        made.append(kind(length, truncate=length == 5))
        return made[-1]

    def vector(num_envs):
        return gym.vector.SyncVectorEnv([one] * num_envs, copy=False, autoreset_mode=mode)

    return one if mode == "plain" else vector, made


class Linear(nnx.Module):
    """A policy, a value and action values, each linear in the observation and zero at first."""

    def __init__(self, observation_space, action_space, rngs):
        actions = gym.spaces.flatdim(action_space)
        self.actor = nnx.Param(jnp.zeros((observation_space.shape[0], actions)))
        self.critic = nnx.Param(jnp.zeros(observation_space.shape[0]))
        self.continuous = isinstance(action_space, gym.spaces.Box)

    def __call__(self, inputs):
        head = inputs.obs @ self.actor[...]
        distribution = flowrl.Gaussian(head, jnp.zeros(())) if self.continuous else flowrl.Categorical(head)
        return flowrl.Outputs(distribution=distribution, value=inputs.obs @ self.critic[...], q=head)


class LinearActorCritic(nnx.Module):
    """For off-policy actor-critics: a policy, and one critic that is linear in the action. All are zero at first."""

    def __init__(self, observation_space, action_space, rngs):
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        self.actor = nnx.Param(jnp.zeros((observation_space.shape[0], 1 + self.discrete)))
        self.critic = nnx.Param(jnp.zeros((observation_space.shape[0], 2)))

    def __call__(self, inputs):
        head = inputs.obs @ self.actor[...]
        distribution = flowrl.Categorical(head) if self.discrete else flowrl.SquashedGaussian(head, -jnp.ones(()))
        return flowrl.Outputs(distribution=distribution, features=inputs.obs @ self.critic[...])

    def action_values(self, features, action):
        return features[:, None] if action is None else features[:, :1] + features[:, 1:] * action


def linear_for(name):
    return LinearActorCritic if name in CONTINUOUS else Linear


class Readout:
    """Stands in for a network in a loss: its outputs are a fixed function of the observations."""

    def __init__(self, function, action_values=None):
        self.function, self.action_values = function, action_values

    def __call__(self, inputs):
        return self.function(inputs.obs)


class SlowFirstWorker(flowrl.Operator):
    """Before a gather, it makes worker 0 take ten times as long as the others."""

    def process(self, item):
        time.sleep(0.2 if self.context.shard == 0 else 0.02)
        yield item


def rollouts(env, *, fragment_length, network=Linear, policy_options=None, **options):
    env = flowrl.EnvFactory(env)
    policy = flowrl.Policy(env, network, **(policy_options or {}))
    workers = flowrl.RolloutWorkers(env, policy, executor="inline", **options)
    return flowrl.ParallelRollouts(workers, fragment_length=fragment_length)


@contextlib.contextmanager
def compilations():
    """Yields a list that grows by one whenever this process compiles something."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("/backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def same(first, second):
    """Whether two trees of arrays are equal, bit for bit."""
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))
