"""The envs that come with flowrl or with its extras."""

import contextlib
import importlib.util
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest

from flowrl.envs.factory import EnvFactory
from flowrl.envs.gymnasium_vector import GymnasiumVector
from flowrl.errors import ConfigError


def play(factory, steps, action, seed=0, count=2):
    """The observations, rewards and ends of a constant action, or of one that depends on the step."""
    with contextlib.closing(pickle.loads(pickle.dumps(factory)).make(count)) as env:
        obs, rewards, ends = env.layout.zeros((steps + 1) * count), [], []
        obs = obs.reshape(steps + 1, count, *obs.shape[1:])
        env.reset(seed, obs[0])
        for step in range(steps):
            actions = np.array([action(step) if callable(action) else action] * count)
            reward, terminated, truncated = env.step(actions, obs[step + 1])
            rewards.append(np.array(reward))
            ends.append(np.logical_or(terminated, truncated))
    return obs, np.array(rewards), np.array(ends)


@pytest.mark.parametrize(
    ("name", "native", "action", "kept"),
    [("CartPole", True, 1, [0, 2]), ("CartPole", False, 1, [0, 2]), ("Pendulum", True, np.float32([1]), [0, 1])],
)
def test_a_task_without_velocities_is_the_same_task_with_fewer_entries(name, native, action, kept):
    partial = EnvFactory(f"flowrl/{name}NoVelocity-v1", native_vector=native)
    obs, rewards, ends = play(partial, 210, action)
    whole = play(EnvFactory(f"{name}-v1", native_vector=native), 210, action)
    np.testing.assert_equal((obs, rewards, ends), (whole[0][..., kept], *whole[1:]))
    assert ends.any()
    assert partial.spaces.observation_space.shape == (2,)
    assert isinstance(partial.make(1), GymnasiumVector) == (native and name == "CartPole")


@pytest.mark.parametrize(
    ("env", "extra"),
    [
        ("ALE/Pong-v5", "atari"),
        ("LunarLander-v3", "box2d"),
        ("Hopper-v5", "mujoco"),
        ("envpool/CartPole-v1", "envpool"),
    ],
)
def test_a_missing_extra_is_named(env, extra, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=rf"^{env} needs flowrl's {extra} extra; run pip install '\.\[{extra}\]'"):
        EnvFactory(env)


def test_atari_gives_stacked_frames_and_true_scores():
    factory = EnvFactory("ALE/SpaceInvaders-v5", native_vector=False)
    obs, rewards, ends = play(factory, 220, 1, count=1)
    assert factory.spaces == (gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6))
    np.testing.assert_array_equal(obs[1:, :, :3], obs[:-1, :, 1:])
    assert rewards.max() >= 5
    assert not ends.any()


def test_atari_takes_kwargs_and_seeds_and_resets_on_the_step_after_an_end():
    factory = EnvFactory("ALE/Breakout-v5", kwargs={"max_num_frames_per_episode": 200, "stack_num": 2})
    first, again, other = (play(factory, 60, lambda step: step % 4, seed) for seed in (1, 1, 7))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first[0], other[0])
    obs, _, ends = first
    end = ends[:, 0].argmax()
    np.testing.assert_array_equal(obs[end + 1, 0, 0], obs[end, 0, 1])
    assert not np.array_equal(obs[end + 2, 0, 0], obs[end + 1, 0, 1])


@pytest.mark.parametrize(
    ("env", "module", "action", "size"),
    [
        ("Hopper-v4", "mujoco", np.zeros(3), 11),
        ("Hopper-v5", "mujoco", np.zeros(3), 11),
        ("LunarLander-v3", "Box2D", 0, 8),
    ],
)
def test_mujoco_and_box2d_are_plain_envs_that_make_no_noise(env, module, action, size):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")
    with warnings.catch_warnings(record=True, action="always") as caught:
        obs, _, _ = play(EnvFactory(env), 3, action)
    assert obs.shape == (4, 2, size)
    assert [str(warning.message) for warning in caught if "gymnasium" in warning.filename] == []


def test_envpool_takes_seeds_and_resets_on_the_step_after_an_end():
    pytest.importorskip("envpool")
    factory = EnvFactory("envpool/CartPole-v1")
    first, again, other = (play(factory, 30, 1, seed) for seed in (1, 1, 7))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first[0], other[0])
    obs, rewards, ends = first
    end = ends[:, 0].argmax()
    assert np.abs(obs[end + 2, 0]).max() <= 0.05 < 0.2 < abs(obs[end + 1, 0, 2])
    assert rewards[end : end + 2, 0].tolist() == [1, 0]
    with pytest.raises(ConfigError, match="did you mean 'envpool/CartPole-v1'"):
        EnvFactory("envpool/Cartpole-v1")
