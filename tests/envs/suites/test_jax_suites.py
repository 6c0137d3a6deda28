"""gymnax's and Brax's envs by name."""

import importlib.util

import numpy as np
import pytest
from numpy.testing import assert_allclose

import flowrl
from tests.plans.toys import Linear
from tests.rollout.harness import Greedy, sample


def fragment(name, length, **kwargs):
    """One fragment of two envs, in which the policy does nothing."""
    env = flowrl.EnvFactory(name, kwargs=kwargs)
    with flowrl.RolloutWorkers(env, flowrl.Policy(env, Linear, exploration=Greedy()), envs_per_worker=2) as workers:
        return sample(workers, length=length)[0]


def assert_truncated_and_reset_anew(made, limit):
    batch = made.batch
    assert np.flatnonzero(batch.truncated.any(axis=1)).tolist() == [limit - 1, 2 * limit]
    assert not batch.terminated.any()
    assert [episode.length for episode in made.episodes] == [limit] * 4
    assert len(np.unique(batch.obs[batch.is_first], axis=0)) == batch.is_first.sum() == 6


def test_gymnaxs_pendulum_is_truncated_at_its_true_last_observation():
    made = fragment("gymnax/Pendulum-v1", 402, g=9)
    assert_truncated_and_reset_anew(made, 200)
    (_, sine, speed), last = made.batch.obs[199].T, made.batch.obs[200]
    assert_allclose(last[:, 2], speed + 1.5 * 9 * sine * 0.05, atol=1e-5)  # Without a torque.


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("brax") is None, reason="it needs the extra brax")
def test_a_brax_env_is_truncated_at_its_true_last_observation():
    made, longer = (fragment("brax/inverted_pendulum", 12, max_episode_steps=limit) for limit in (5, 6))
    assert_truncated_and_reset_anew(made, 5)
    assert_allclose(made.batch.obs[:6], longer.batch.obs[:6])
    with pytest.raises(flowrl.ConfigError, match="did you mean 'brax/halfcheetah'"):
        _ = flowrl.EnvFactory("brax/half_cheetah").spaces


@pytest.mark.slow
def test_each_of_gymnaxs_envs_fits_its_spaces_and_ends():
    import gymnax

    # The first downloads its images, and the second cannot be stepped in gymnax 0.0.9 itself.
    for name in sorted(set(gymnax.registered_envs) - {"MNISTBandit-bsuite", "SimpleBandit-bsuite"}):
        env = flowrl.EnvFactory(f"gymnax/{name}").make_single(0, 0)
        env.reset(seed=0)
        env.action_space.seed(0)
        env.set_wrapper_attr("max_episode_steps", 3)
        assert any(any(env.step(env.action_space.sample())[2:4]) for _ in range(3)), name


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("gymnax/Cartpole", {}, "did you mean 'gymnax/CartPole-v1'"),
        ("gymnax/CartPole-v1", {"gravty": 1}, "no parameter 'gravty'; did you mean 'gravity'"),
        ("gymnax/CartPole-v1", {"gravity": "low"}, "'gravity' takes a number"),
    ],
)
def test_wrong_names_and_values_are_refused(name, kwargs, message):
    with pytest.raises(flowrl.ConfigError, match=message):
        _ = flowrl.EnvFactory(name, kwargs=kwargs).spaces


@pytest.mark.parametrize("name", ["gymnax/CartPole-v1", "brax/ant"])
def test_without_its_extra_the_message_has_the_command(name, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(flowrl.ConfigError, match=rf"pip install '.\[{name.partition('/')[0]}\]'"):
        flowrl.EnvFactory(name)
