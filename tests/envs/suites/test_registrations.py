"""What an id was registered with takes effect or is named, and so is the code that fails in making an env."""

import contextlib
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec

from flowrl.envs.factory import EnvFactory
from flowrl.envs.vector import EnvList
from flowrl.errors import ConfigError
from tests.envs.scripted import Scripted
from tests.envs.suites.test_suites import play


def variant(limit=None, wrappers=(), **kwargs):
    settings = {"max_episode_steps": limit, "additional_wrappers": wrappers, "kwargs": {"game": "breakout", **kwargs}}
    return EnvSpec("Variant-v0", "ale_py.env:AtariEnv", **settings)


def test_an_atari_variant_keeps_its_step_limit():
    obs, _, ends = play(EnvFactory(variant(limit=3, stack_num=2, noop_max=0)), 8, 2, count=1)
    assert np.flatnonzero(ends).tolist() == [2, 6]
    np.testing.assert_array_equal(obs[4], obs[0])


def test_an_atari_variant_with_its_own_preprocessing_is_made_as_registered():
    flatten = gym.wrappers.FlattenObservation.wrapper_spec()
    assert EnvFactory(variant(obs_type="ram")).spaces.observation_space.shape == (128,)
    assert EnvFactory(variant(wrappers=(flatten,))).spaces.observation_space.shape == (210 * 160 * 3,)


@pytest.mark.parametrize("setting", ["mode", "difficulty", "sound_obs"])
def test_an_atari_setting_that_the_vector_env_lacks_is_refused(setting):
    for factory in (EnvFactory(variant(**{setting: 1})), EnvFactory(variant(), kwargs={setting: 1})):
        with pytest.raises(ConfigError, match=f"has no setting {setting}"):
            _ = factory.spaces


def test_in_evaluation_breakout_goes_on_for_a_policy_that_never_fires():
    factory = EnvFactory("ALE/Breakout-v5")
    with contextlib.closing(factory.make(1)) as env:
        for name, value in factory.evaluation_params.items():
            env.set_attribute(name, value)
        env.reset(0, obs := env.layout.zeros(1))
        assert any(env.step(np.zeros(1, int), obs)[1][0] for _ in range(600))
    assert not EnvFactory("ALE/Pong-v5").evaluation_params


class OwnCartPole(CartPoleEnv):
    pass


def test_a_variant_of_an_id_is_not_stepped_by_a_vector_env_that_ignores_the_change():
    spec = gym.spec("CartPole-v1")
    for factory in (
        EnvFactory(dataclasses.replace(spec, entry_point=OwnCartPole)),
        EnvFactory(dataclasses.replace(spec, max_episode_steps=None)),
        EnvFactory(spec, kwargs={"max_episode_steps": -1}),
    ):
        assert isinstance(factory.make(1), EnvList)


class Unmakeable(Scripted):
    def __init__(self, error):
        raise error


@pytest.mark.parametrize("error", [AssertionError, TypeError])
@pytest.mark.parametrize("maker", [Unmakeable, EnvSpec("Unmakeable-v0", Unmakeable)])
def test_a_constructor_that_fails_is_shown_with_its_line(maker, error):
    with pytest.raises(ConfigError, match=r"test_registrations\.py, line \d+, in __init__: raise error") as caught:
        _ = EnvFactory(maker, kwargs={"error": error}).spaces
    assert isinstance(caught.value.__cause__, error)


def test_an_unknown_id_may_need_its_module():
    with pytest.raises(ConfigError, match="my_package:RemoteLearners-v0"):
        EnvFactory("RemoteLearners-v0")
