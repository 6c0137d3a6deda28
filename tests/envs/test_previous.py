import numpy as np
import pytest
from gymnasium import spaces

from flowrl.envs.factory import EnvFactory
from flowrl.envs.previous import Previous
from flowrl.errors import ConfigError

FREE = spaces.Box(-np.inf, np.inf, (1,))


@pytest.mark.parametrize(
    ("space", "action", "encoded"),
    [
        (spaces.Discrete(3, start=-1), -1, [1, 0, 0]),
        (spaces.MultiDiscrete([[2], [3]], start=[[5], [-1]]), [[6], [0]], [0, 1, 0, 1, 0]),
        (spaces.MultiBinary(2), [0, 1], [1, 0, 0, 1]),
        (spaces.Box(np.float32([300, 0, 2]), np.float32([500, np.inf, 2])), [450, 7, 2], [0.5, 7, 0]),
    ],
)
def test_an_action_is_one_hot_or_scaled_to_its_bounds(space, action, encoded):
    assert Previous(FREE, space).encode(np.array([action])).tolist() == [encoded]


def test_an_observation_that_is_no_dict_goes_under_obs():
    factory = EnvFactory("CartPole-v1", observe_previous=True)
    env = factory.make(2)
    obs = env.layout.zeros(2)
    env.reset(0, obs)
    env.step(np.array([0, 1]), obs)
    seen = env.layout.view(obs)
    assert factory.spaces.observation_space == env.observation_space
    assert env.observation_space["obs"] == factory.own_spaces.observation_space
    assert np.sign(seen["obs"][:, 1]).tolist() == [-1, 1]
    assert (seen["previous_action"].tolist(), seen["previous_reward"].tolist()) == ([[1, 0], [0, 1]], [[1], [1]])


def test_an_envs_own_key_is_not_overwritten():
    with pytest.raises(ConfigError, match="already have 'previous_reward'"):
        Previous(spaces.Dict(previous_reward=FREE), FREE)
