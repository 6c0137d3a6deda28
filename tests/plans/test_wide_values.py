"""Whole runs and large networks, with values beyond 32 bits, constants, JAX's 64-bit mode and NaN in filler."""

import functools
import os
import pathlib
import subprocess
import sys

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose

import flowrl
from flowrl.testing import fake_batches
from tests.plans.toys import PLANS, counters, make_plan

pytestmark = pytest.mark.slow

LARGE = {"count": np.array([3 * 10**9]), "choice": 2**40 + 1}


class Large(gym.Env):
    observation_space = Dict(count=Box(0, 2**40, (1,), np.int64), choice=Discrete(2, start=2**40))
    action_space = Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        return LARGE, {}

    def step(self, action):
        return LARGE, 1.0, False, False, {}


class Scaling(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.scales = [jnp.array([1e-9])]
        self.value = nnx.Param(jnp.zeros(()))

    def __call__(self, inputs):
        mean = inputs.obs["count"] * self.scales[0] + inputs.obs["choice"][:, 1:]
        return flowrl.Outputs(flowrl.Gaussian(mean, jnp.zeros(())), value=self.value[...] * mean[:, 0])


@pytest.mark.parametrize("x64", [False, True])
def test_large_observations_and_constants_survive_a_resume_and_an_export(x64, tmp_path):
    with jax.enable_x64(x64):
        for updates in (1, 2):
            plan = make_plan("appo", env=Large, network=Scaling, normalize_obs=False)
            flowrl.train(plan, run_dir=tmp_path, resume=updates > 1, stop_updates=updates, progress=False)
    for loaded_with_x64 in (False, True):
        with jax.enable_x64(loaded_with_x64):
            assert_allclose(flowrl.load_policy(tmp_path).act(LARGE), [4], rtol=1e-6)


@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in PLANS), ("ppo", {"memory": "lstm"})])
def test_each_plan_trains_in_64_bit_mode_and_its_policy_acts_outside_it(name, settings, tmp_path, caplog):
    env = counters(plan=name)[0]
    with jax.enable_x64(True):
        plan = make_plan(name, env=env, hidden_sizes=(4,), **settings)
        assert flowrl.train(plan, run_dir=tmp_path, stop_updates=2, progress=False).report["updates"] >= 2
    policy = flowrl.load_policy(tmp_path)
    assert policy.act(np.zeros(2), sample=True) in policy.action_space
    assert "compiled anew" not in caplog.text


def test_a_policy_from_logged_data_keeps_its_unscaled_inputs_after_a_start_and_a_resume(tmp_path):
    def plan():
        return make_plan("ppo", env="CartPole-v1", hidden_sizes=(4,), normalize_obs=True)

    def loss(model, batch, context):
        return flowrl.unroll(model, batch).value, {}, {}

    logged = flowrl.Stream(fake_batches(1))
    learner = flowrl.Learner(plan().resources["policy"], loss, optax.sgd(0.1))
    flowrl.train(logged | flowrl.TrainOneStep(learner), run_dir=tmp_path / "logged", progress=False)
    flowrl.train(plan(), init_from=tmp_path / "logged", run_dir=tmp_path / "run", stop_updates=2, progress=False)
    flowrl.train(resumed := plan(), run_dir=tmp_path / "run", resume=True, stop_updates=4, progress=False)
    scales = resumed.resources["learner"].weights().scales
    assert (scales["obs_mean"].tolist(), scales["obs_scale"].tolist()) == ([0] * 4, [1] * 4)


SEVERAL_DEVICES = """
import flowrl, numpy as np
from tests.learning import on_devices

def loss(model, batch, context):
    per_row, metrics, outputs = flowrl.APPOLoss(kl_target=None)(model, batch, context)
    return per_row * batch.reward / batch.reward, metrics, outputs

options, blocks = on_devices.CASES["column_minibatches"]
on_devices.CASES["plain"] = {**options, "loss": flowrl.APPOLoss(kl_target=None)}, blocks
on_devices.CASES["nan"] = {**options, "loss": loss}, blocks
plain, guarded = (on_devices.run(*case)["values"]["state"]["params"] for case in [("plain", 1), ("nan", 2)])
for path in plain:
    np.testing.assert_allclose(guarded[path], plain[path], atol=1e-5, equal_nan=False)
"""


def test_several_devices_leave_out_filler_that_is_not_finite():
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", SEVERAL_DEVICES], env=env, cwd=pathlib.Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("options", [{"memory": "lstm", "memory_size": 4}, {"bfloat16": True}])
def test_a_network_on_images_leaves_out_filler_that_is_not_finite(options):
    def loss(model, batch, context):
        return flowrl.unroll(model, batch).value * batch.reward / batch.reward, {}, {}

    torso = {name: value for name, value in options.items() if name != "bfloat16"}
    network = functools.partial(flowrl.ActorCritic, hidden_sizes=(), **torso)
    policy = flowrl.Policy(flowrl.Spaces(Box(0, 255, (36, 36, 1), np.uint8), Discrete(2)), network)
    state = {"state": {name: np.zeros((2, 1, 4), np.float32) for name in ("cell", "hidden")}} if torso else {}
    batch = flowrl.Batch(obs=np.full((3, 1, 36, 36, 1), 9, np.uint8), reward=[[1.0], [0]], valid=[[1], [0]], **state)
    with flowrl.Learner(policy, loss, optax.sgd(0.1), epochs=2, bfloat16="bfloat16" in options) as learner:
        assert 0 < learner.train(batch)[0]["gradient_norm"] < np.inf
