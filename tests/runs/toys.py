"""Small plans, envs and networks for the tests of runs. Subprocesses import them too."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flowrl
import flowrl_plans

SMALL = {"hidden_sizes": (8,), "envs_per_worker": 4, "fragment_length": 8, "executor": "inline"}
SMALL_REPLAY = {
    **SMALL,
    "capacity": 2000,
    "warmup_rows": 100,
    "batch_size": 16,
    "updates_per_sample": 2,
    "rows_per_env_step": 1,
    "eval_every_updates": 0,
}


def ppo(**changes):
    return flowrl_plans.ppo(flowrl_plans.PPOConfig(**{**SMALL, "epochs": 1, "minibatches": 1, **changes}))


def appo(**changes):
    settings = {**SMALL, "epochs": 1, "minibatches": 2, "target_every_updates": 7, "kl_target": 1e-6}
    return flowrl_plans.appo(flowrl_plans.APPOConfig(**{**settings, **changes}))


def dqn(**changes):
    return flowrl_plans.dqn(flowrl_plans.DQNConfig(**{**SMALL_REPLAY, **changes}))


def apex(**changes):
    return flowrl_plans.apex(flowrl_plans.ApexConfig(**{**SMALL_REPLAY, **changes}))


def train(plan, **options):
    return flowrl.train(plan, progress=False, **options)


def too_old(*arguments):
    """Stands in for a later JAX that refuses a stored program."""
    raise NotImplementedError("this program is too old")


class Dial(gym.Env):
    """Observations far from 0, and actions between 300 and 500, of which 450 pays best."""

    observation_space = gym.spaces.Box(90, 110, (2,), np.float64)
    action_space = gym.spaces.Box(300, 500, (1, 2), np.float32)

    def __init__(self, length=5):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.uniform(90, 110, 2), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        return self.np_random.uniform(90, 110, 2), -abs(action - 450).sum(), self.steps >= self.length, False, {}


class Counting(nnx.Module):
    """A recurrent network that counts from 7, and chooses the action `count % 2`."""

    def __init__(self, observation_space, action_space, rngs):
        self.value = nnx.Param(jnp.zeros(()))

    def initial_state(self):
        return {"count": jnp.array(7.0)}

    def __call__(self, inputs):
        count = inputs.state["count"]
        logits = 20 * jnp.stack([1 - count % 2, count % 2], axis=-1)
        return flowrl.Outputs(flowrl.Categorical(logits), self.value[...] + 0 * count, state={"count": count + 1})
