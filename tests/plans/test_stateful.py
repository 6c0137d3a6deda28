"""Every plan trains, saves and exports a network with BatchNorm, Dropout and a noisy layer."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

import flowrl
import flowrl_plans
from flowrl.cli.registry import find_plan
from tests.datasets.logs import OFFLINE, needed_by
from tests.envs.compiled import toys as compiled
from tests.envs.multi_agent_fakes import PaysForOne, with_box_actions
from tests.plans.toys import CONTINUOUS, ON_POLICY, PLANS, counters, make_plan, same

pytestmark = pytest.mark.slow


class Part(nnx.Module):
    def __init__(self, observation_space, outputs, rngs, memory):
        self.torso = flowrl.Torso(observation_space, rngs, memory=memory, memory_size=2)
        self.norm = nnx.BatchNorm(self.torso.size, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.last = flowrl.NoisyLinear(self.torso.size, outputs, rngs=rngs)

    def __call__(self, obs, state):
        features, state = self.torso(obs, state)
        return self.last(self.dropout(self.norm(features))), state


class Layered(nnx.Module):
    """It has the outputs that any plan reads."""

    def __init__(self, observation_space, action_space, rngs, *, memory="none"):
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        self.actor = Part(observation_space, action_space.n if self.discrete else 1, rngs, memory)
        self.critic = Part(observation_space, 2, rngs, "none")

    def initial_state(self):
        return self.actor.torso.initial_state()

    def __call__(self, inputs):
        (head, state), (features, _) = self.actor(inputs.obs, inputs.state), self.critic(inputs.obs, None)
        distribution = flowrl.Categorical(head) if self.discrete else flowrl.SquashedGaussian(head, 0 * head - 1)
        q = head if self.discrete else None
        return flowrl.Outputs(distribution, value=features[:, 0], q=q, state=state, features=features)

    def action_values(self, features, action):
        return features[:, None] if action is None else features[:, :1] + features[:, 1:] * action


def train(plan, run_dir, updates, **options):
    return flowrl.train(plan, run_dir=run_dir, stop_updates=updates, progress=False, **options).report


@pytest.mark.parametrize(
    ("name", "memory"),
    [*((name, "none") for name in PLANS), *((name, "gru") for name in ("ppo", "appo", "r2d2", "sac"))],
)
def test_no_layer_is_silently_idle_and_all_are_saved_and_exported(name, memory, tmp_path, caplog):
    def make():
        sequences = {"burn_in": 8} if name == "sac" and memory != "none" else {}
        network = functools.partial(Layered, memory=memory)
        return make_plan(name, env=counters(plan=name)[0], network=network, **sequences)

    train(plan := make(), tmp_path, 6)
    state = plan.resources["learner"].get_state()
    for params in filter(None, (state["params"], state["target"])):
        for part in ("actor", "critic"):
            assert 2 < params[f"{part}/norm/mean"][1] < 5  # The episodes' lengths, 3 and 5.
    assert caplog.text.count("dropout is off") == (name in ON_POLICY)
    assert "no loss moves" not in caplog.text
    train(resumed := make(), tmp_path, 0, resume=True)
    assert same(resumed.resources["learner"].get_state(), state)
    obs = np.random.default_rng(0).uniform(0, 5, (20, 2)).astype(np.float32)
    assert_array_equal(flowrl.load_policy(tmp_path).act(obs)[:3], flowrl.load_policy(tmp_path).act(obs[:3]))


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_the_ratio_is_one_before_each_first_update(memory):
    network = functools.partial(Layered, memory=memory)
    for result in make_plan("ppo", env=counters()[0], network=network, learning_rate=0.1) | flowrl.Take(3):
        assert result.metrics["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", ["ppo", "a3c", "dqn", "sac"])
def test_each_agent_s_policy_has_statistics_of_its_own(name, tmp_path):
    env = with_box_actions(PaysForOne) if name in CONTINUOUS else PaysForOne
    report = train(plan := make_plan(name, env=env, network=Layered, policies="separate"), tmp_path, 12)
    for agent in ("agent_0", "agent_1"):
        assert plan.resources["policies"].weights(agent).params["actor/norm/mean"].any()
        assert name != "ppo" or report[f"{agent}/kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", OFFLINE)
def test_plans_that_learn_from_a_dataset_train_with_them(name, caplog):
    config = find_plan(name.replace("_", "-")).make_config(needed_by(name) | {"eval_every_updates": 0})
    train(plan := getattr(flowrl_plans, name)(config, network=Layered), None, 2)
    assert plan.resources["learner"].weights().params["actor/norm/mean"].any()
    assert "dropout is off" not in caplog.text


def test_a_compiled_env_s_sampler_records_the_noise_too():
    for result in make_plan("ppo", env=compiled.Counter, network=Layered, learning_rate=0.1) | flowrl.Take(2):
        assert result.metrics["kl"] == pytest.approx(0, abs=1e-6)


def test_a_league_s_learners_and_snapshots_have_them(tmp_path):
    config = flowrl_plans.LeagueConfig(env="flowrl/TwoCartPoles-v1", executor="inline")
    assert train(flowrl_plans.league(config, network=Layered), tmp_path, 4)["updates"] >= 4


@pytest.mark.parametrize("name", ["ppo", "a3c", "apex"])
def test_they_work_on_ray(name, ray, tmp_path):
    settings = {"executor": "ray", "env": "CartPole-v1", "num_workers": 2, "num_shards": 1}
    report = train(plan := make_plan(name, network=Layered, **settings), tmp_path, 4)
    assert plan.resources["learner"].weights().params["actor/norm/var"].max() < 0.9
    assert name != "ppo" or report["kl"] == pytest.approx(0, abs=1e-6)
