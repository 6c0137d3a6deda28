"""A plan's exploration, changed from Python, and noise that lingers."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
import flowrl_plans
from flowrl import ConfigError, OrnsteinUhlenbeckNoise, Take
from tests.plans.toys import CONFIGS, Counter, LinearActorCritic, counters, rollouts, settings_for

BOX = gym.spaces.Box(0, 1, (1,))


class Pushed(OrnsteinUhlenbeckNoise):
    """Every draw is 1, so that with theta 0.5 step t of an episode has the noise std * (2 - 0.5 ** t)."""

    def noise(self, outputs, key):
        return 1 + 0 * super().noise(outputs, key)


class TwoCounters:
    """Agents that end after 3 and 5 steps, and observe how many they have made."""

    possible_agents = ("short", "long")

    def observation_space(self, agent):
        return Counter.observation_space

    def action_space(self, agent):
        return BOX

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.zeros(2, np.float32)), {}

    def step(self, actions):
        self.steps += 1
        ended = {agent: self.steps == (3 if agent == "short" else 5) for agent in self.agents}
        self.agents = [agent for agent in ended if not ended[agent]]
        obs = dict.fromkeys(ended, np.array([self.steps, 0], np.float32))
        return obs, dict.fromkeys(ended, 0.0), ended, dict.fromkeys(ended, False), {}

    def close(self):
        pass


def make(name, exploration, network=None, **settings):
    config = CONFIGS[name](**settings_for(name, **settings))
    return getattr(flowrl_plans, name)(config, network=network, exploration=exploration)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": counters("NextStep", plan="td3")[0]},
        pytest.param({"env": counters("SameStep", plan="td3")[0]}, marks=pytest.mark.slow),
        pytest.param({"env": counters(plan="td3")[0], "remote_envs": "async"}, marks=pytest.mark.slow),
        {"env": TwoCounters},
    ],
    ids=["next step", "same step", "remote", "many agents"],
)
def test_each_env_or_agent_has_its_own_noise_which_begins_anew_with_its_episode(settings, tmp_path):
    plan = make("td3", Pushed(std=0.25, theta=0.5), LinearActorCritic, learning_rate=0.0, batch_size=64, **settings)
    batches = []
    flowrl.train(
        plan | flowrl.Tap(lambda one: batches.append(one.batch)), stop_updates=2, run_dir=tmp_path, progress=False
    )
    steps, actions = np.concatenate([[batch.obs[0, :, 0], batch.action[0, :, 0]] for batch in batches], axis=1)
    assert set(steps) == {0, 1, 2, 3, 4}
    assert_allclose(actions, 0.25 * (2 - 0.5**steps), rtol=1e-6)

    policy, obs = flowrl.load_policy(tmp_path), np.zeros((2, 2))
    for _ in range(2):  # An exported policy carries no noise from step to step.
        assert_allclose(2 * policy.act(obs, sample=True), 1.25)
    assert_array_equal(policy.act(obs[:1]), 0.5)


def fragment(exploration, length, network=LinearActorCritic):
    env, _ = counters(lengths=(length + 1,), plan="td3")
    options = {"fragment_length": length, "envs_per_worker": 32, "policy_options": {"exploration": exploration}}
    (batch,) = rollouts(env, network=network, **options) | flowrl.SyncGather() | Take(1)
    return batch


def test_the_noise_has_the_stated_deviation_and_correlation_and_the_warm_up_has_none():
    noise = fragment(OrnsteinUhlenbeckNoise(std=0.1), 256).action[32:, :, 0]
    assert noise.std() == pytest.approx(0.1 / np.sqrt(0.15 * 1.85), rel=0.06)
    assert np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1] == pytest.approx(0.85, abs=0.03)
    assert abs(np.corrcoef(noise[:, 1:].ravel(), noise[:, :-1].ravel())[0, 1]) < 0.1
    at_first = (kind(random_env_steps=1000) for kind in (OrnsteinUhlenbeckNoise, flowrl.GaussianNoise))
    assert_allclose(*(fragment(one, 8).action for one in at_first), atol=1e-6)


@pytest.mark.slow
def test_the_noise_lingers_beside_a_networks_memory_and_stays_out_of_the_batch():
    network = functools.partial(flowrl.QActorCritic, hidden_sizes=(), deterministic=True, memory="gru", memory_size=2)
    calm, pushed = (fragment(one, 3, network) for one in (flowrl.GaussianNoise(std=0), Pushed(std=0.25, theta=0.5)))
    assert_allclose((pushed.action - calm.action)[:, 0, 0], [0.25, 0.375, 0.4375], atol=1e-6)
    assert_allclose(pushed.state["actor"]["hidden"], calm.state["actor"]["hidden"], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "exploration", "settings", "message"),
    [
        ("ppo", OrnsteinUhlenbeckNoise(), {"env": "Pendulum-v1"}, "OrnsteinUhlenbeckNoise does not record"),
        ("dqn", OrnsteinUhlenbeckNoise(), {}, "Box"),
        ("dqn", flowrl.Exploration(), {}, r"Outputs\(distribution="),
        ("dqn", flowrl.ApexEpsilons(), {"epsilon_end": 0.5}, "epsilon_end would have no effect"),
        ("apex", flowrl.EpsilonGreedy(), {"epsilon_base": 0.5}, "epsilon_base would have no effect"),
        ("td3", OrnsteinUhlenbeckNoise(), {"action_noise": 0.5}, "action_noise would have no effect"),
    ],
)
def test_an_exploration_that_cannot_work_is_refused_before_the_start(name, exploration, settings, message):
    with pytest.raises(ConfigError, match=message):
        flowrl.train(make(name, exploration, **settings), stop_updates=1, progress=False)
