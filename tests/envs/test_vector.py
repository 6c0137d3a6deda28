import gymnasium as gym
import numpy as np
import pytest

from flowrl.envs.factory import EnvFactory
from flowrl.errors import ConfigError
from tests.envs.fakes import KINDS, Counter


def test_an_attribute_of_a_native_vector_env_changes_its_physics():
    env, obs = EnvFactory("CartPole-v1").make(2), np.zeros((2, 4))
    env.set_attribute("force_mag", 0.0)
    env.reset(0, obs)
    env.step(np.ones(2, int), obs)
    assert np.abs(obs[:, 1]).max() < 0.06  # With the usual force it would be about 0.2.
    with pytest.raises(ConfigError, match="did you mean 'force_mag'"):
        env.set_attribute("force", 0.0)


def test_an_attribute_of_a_wrapper_is_set_on_that_wrapper():
    wrapped = gym.wrappers.vector.NormalizeReward(KINDS["NextStep"](1))
    EnvFactory(lambda num_envs: wrapped).make(1).set_attribute("gamma", 0.5)
    assert wrapped.gamma == 0.5


def test_each_env_gets_its_own_copy_of_a_value():
    envs = [Counter(), Counter()]
    EnvFactory(iter(envs).__next__).make(2).set_attribute("level", [1])
    envs[0].level.append(2)
    assert envs[1].level == [1]


def test_an_env_that_fails_to_close_does_not_keep_the_others_open():
    closed = []

    class Stubborn(Counter):
        def close(self):
            closed.append(self)
            raise OSError("busy")

    env = EnvFactory(Stubborn).make(3)
    with pytest.raises(OSError, match="busy"):
        env.close()
    env.close()
    assert len(closed) == 3
