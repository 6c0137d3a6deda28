"""`quantiles` and `noisy` in the Q-learning plans."""

import itertools
import os
import pathlib
import subprocess
import sys

import gymnasium as gym
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import flowrl
from flowrl import Take
from flowrl_plans import DQNConfig, PPODQNConfig, dqn, ppo_dqn
from tests.plans.toys import Linear, make_plan

NO_EPSILON = {"epsilon_start": 0.0, "epsilon_end": 0.0, "epsilon_base": 0.0}


class Lottery(gym.Env):
    """One step, which pays 0 and 10 in turns. The mask rules out the last action."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self):
        self.prizes = itertools.cycle([0.0, 10.0])

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        assert action != 2
        return np.ones(1, np.float32), next(self.prizes), True, False, {"action_mask": np.zeros(3, np.int8)}


def test_the_quantiles_of_a_lottery_are_learned_under_masks_n_steps_and_priorities():
    sizes = {"hidden_sizes": (), "batch_size": 256, "updates_per_sample": 25, "rows_per_env_step": 400.0}
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 1500))
    plan = make_plan("dqn", env=Lottery, quantiles=8, priority_beta=1.0, epsilon_end=1.0, optimizer=optimizer, **sizes)
    list(plan | Take(60))
    outputs = plan.resources["learner"].module()(flowrl.Inputs(np.ones((1, 1), np.float32)))
    lower = np.array([1 / 15, 3 / 13, 5 / 11, 7 / 9])
    assert_allclose(outputs.quantiles[0, :2], [[*lower, *(10 - lower[::-1])]] * 2, atol=0.15)
    assert_allclose(outputs.q[0, :2], 5, atol=0.1)


class Wheel(gym.Env):
    """Always looks the same and pays nothing, so only noise tells its actions apart. The even ones are ruled out."""

    action_space = gym.spaces.Discrete(32)
    mask = np.arange(32, dtype=np.int8) % 2

    def __init__(self, shape=(1,), dtype="float32"):
        self.observation_space = gym.spaces.Box(0, 255, shape, dtype)
        self.obs, self.steps = np.ones(shape, dtype), 0

    def reset(self, *, seed=None, options=None):
        return self.obs, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action]
        self.steps += 1
        return self.obs, 0.0, False, self.steps % 8 == 0, {"action_mask": self.mask}


def test_each_worker_env_and_step_has_its_own_noise_and_so_has_the_target():
    def apart(model, batch, context):
        online, target = (flowrl.unroll(one, batch, training=True).q[..., 1] for one in (model, context.target))
        return 0 * online, {"apart": abs(online - target)}, {"td_error": online}

    settings = {"hidden_sizes": (), "num_workers": 2, "envs_per_worker": 2, "fragment_length": 16, **NO_EPSILON}
    fragments = []
    plan = make_plan("dqn", env=Wheel, noisy=True, loss=apart, **settings)
    first, second = plan.insert_before("NStepReturns", flowrl.Tap(fragments.append)) | Take(2)
    columns = np.concatenate([fragment.action for fragment in fragments], axis=1).T
    assert len({tuple(column) for column in columns}) == len(columns) >= 4
    assert all(len(set(column)) > 1 for column in columns)
    # Both networks have the same weights, and all rows the same observation.
    assert 0 < first.metrics["apart"] != second.metrics["apart"] > 0


def test_an_actions_quantiles_share_their_noise_so_that_it_does_not_cancel_in_q():
    spaces = Lottery.observation_space, Lottery.action_space
    network = flowrl.QNetwork(*spaces, nnx.Rngs(0), hidden_sizes=(), quantiles=8, noisy=True)
    first, second = (network(flowrl.Inputs(np.ones((1, 1), np.float32))) for _ in range(2))
    (change,) = np.asarray(second.q - first.q)
    assert len(set(change)) == 3
    assert_allclose((second.quantiles - first.quantiles)[0].T, [change] * 8, atol=1e-5)


IMAGES = {"env_kwargs": {"shape": [36, 36, 1], "dtype": "uint8"}, "bfloat16": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dqn", {"dueling": False, "double": False, "n_step": 1, "priority_alpha": 0.0}),
        ("apex", IMAGES),
        ("r2d2", {"rescale_values": False, "memory_size": 4}),
    ],
)
def test_both_combine_with_other_settings_resume_and_export_without_noise(name, settings, tmp_path):
    actions = []
    for updates in (4, 8):
        plan = make_plan(name, env=Wheel, quantiles=4, noisy=True, hidden_sizes=(16,), **settings, **NO_EPSILON)
        plan |= flowrl.Tap(lambda result: actions.extend(result.batch.action[result.batch.valid]))
        outcome = flowrl.train(plan, stop_updates=updates, run_dir=tmp_path, resume=True, progress=False)
    assert outcome.report["updates"] == 8
    assert len(set(actions)) > 1
    policy = flowrl.load_policy(tmp_path, seed=0)
    obs = np.ones((64, *policy.observation_space.shape))
    assert len(set(policy.act(obs, mask=Wheel.mask))) == 1
    assert len(set(policy.act(obs, mask=Wheel.mask, sample=True))) > 1


ON_FOUR_DEVICES = """
import numpy as np, optax
from flowrl import Take
from tests.plans.test_quantiles_and_noise import Wheel, make_plan

def trained(count):
    plan = make_plan("dqn", env=Wheel, quantiles=4, noisy=True, num_devices=count, optimizer=optax.sgd(0.1))
    list(plan | Take(3))
    return plan.resources["learner"].get_state()["params"]

one, four = trained(1), trained(4)
for path in one:
    np.testing.assert_allclose(four[path], one[path], atol=1e-5)
"""


@pytest.mark.slow
def test_four_devices_learn_what_one_does():
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", ON_FOUR_DEVICES], env=env, cwd=pathlib.Path(__file__).parents[2], check=True)


def test_ppo_dqn_gives_them_to_its_dqn_policy():
    store = ppo_dqn(PPODQNConfig(quantiles=5, noisy=True, hidden_sizes=())).resources["policies"]
    shapes = [shape.shape for shape in store.kinds["dqn"].model.shapes.values()]
    assert sorted(shapes) == [(4, 15), (4, 15), (15,), (15,)]


@pytest.mark.parametrize("setting", [{"quantiles": 8}, {"noisy": True}])
def test_they_are_refused_with_a_network_of_your_own(setting):
    with pytest.raises(flowrl.ConfigError, match="no effect, because the plan was given a network"):
        make_plan("apex", network=Linear, **setting)


def test_rescaled_values_have_no_quantiles():
    with pytest.raises(flowrl.ConfigError, match="rescale_values turned off"):
        make_plan("r2d2", quantiles=8)


def test_a_users_own_fields_of_those_names_turn_nothing_on():
    class Mine(DQNConfig):
        quantiles: int = 8
        noisy: bool = True

    assert (Mine().quantiles, Mine().noisy) == (8, True)
    own, plain = (dqn(config).resources["learner"].policy.model.shapes for config in (Mine(), DQNConfig()))
    assert own == plain
    dqn(Mine(quantiles=4), network=Linear)
