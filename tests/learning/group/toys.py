"""Learners that the tests run alone and as a group, and ways to reach into a group's members."""

import os

import jax
import numpy as np
import optax
import psutil
from flax import nnx
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from tests.learning.on_devices import with_td_errors
from tests.plans.toys import Linear

SPACES = flowrl.Spaces(Box(-9, 9, (2,)), Discrete(2))
MAX_NORM = 0.05


def make_learner(optimizer=None):
    """PPO with standardized advantages. SGD, because Adam would hide a wrong factor in the gradients."""
    optimizer = optimizer or optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.sgd(1.0, momentum=0.5))
    policy = flowrl.Policy(SPACES, Linear, normalize_obs=True)
    prepare = flowrl.GAE(standardize=True)
    return flowrl.Learner(policy, with_td_errors(flowrl.PPOLoss()), optimizer, prepare=prepare, num_devices=1)


def make_batch(seed=0, *, first_rows=3):
    """The first of two members gets `first_rows` valid rows, and the second 61."""
    rng, shape = np.random.default_rng(seed), (16, 8)
    valid = np.concatenate([np.arange(64).reshape(16, 4) < rows for rows in (first_rows, 61)], axis=1)
    return flowrl.Batch(
        obs=rng.normal(size=(17, 8, 2)).astype(np.float32),
        reward=np.where(valid, rng.normal(size=shape), np.nan).astype(np.float32),
        action=rng.integers(2, size=shape),
        log_prob=np.log(rng.uniform(0.3, 0.7, shape)).astype(np.float32),
        terminated=rng.random(shape) < 0.2,
        valid=valid,
    )


class Stateful(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.norm = nnx.BatchNorm(2, momentum=0.0, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(2, 2, rngs=rngs)

    def __call__(self, inputs):
        return flowrl.Outputs(q=self.head(self.drop(self.norm(inputs.obs))))


def assert_close(one, other):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5, rtol=1e-5, equal_nan=False), one, other)


def assert_members_identical(group):
    first, *others = group.members.call_all("get_state")
    for other in others:
        jax.tree.map(assert_array_equal, first, other)
    return first


def on_actor(actors, index, function):
    """Calls `function` with one actor's object, in that actor's process."""
    import ray

    handle = actors.members[index].ref.handle
    return ray.get(handle.__ray_call__.remote(lambda host: function(host.target)), timeout=200)


def process_of(actors, index):
    return psutil.Process(on_actor(actors, index, lambda _: os.getpid()))


def before_next_update(group, index, action):
    """Makes one member call `action` when it has its next batch, and the other members wait for its gradients."""

    def install(member):
        learner = member._learner

        def train(batch):
            del learner.train
            action()
            return learner.train(batch)

        learner.train = train

    on_actor(group.members, index, install)
