import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest

from flowrl.envs.factory import EnvFactory
from flowrl.envs.gymnasium_vector import GymnasiumVector
from flowrl.envs.vector import EnvList
from flowrl.errors import ConfigError
from tests.envs.fakes import KINDS, Counter, events


def steps_to_first_end(env):
    obs = np.zeros((env.count, *env.observation_space.shape))
    env.reset(0, obs)
    for step in range(1, 100):
        _, terminated, truncated = env.step(np.zeros(env.count, int), obs)
        if np.any(terminated) or np.any(truncated):
            return step
    return None


def test_an_id_uses_its_native_vector_env_unless_told_not_to():
    assert isinstance(EnvFactory("CartPole-v1").make(2), GymnasiumVector)
    assert isinstance(EnvFactory("CartPole-v1", native_vector=False).make(2), EnvList)
    assert isinstance(EnvFactory("Pendulum-v1").make(2), EnvList)


def test_spaces_are_those_of_one_env_which_is_closed(tmp_path):
    for kind, make in KINDS.items():
        factory = EnvFactory(make, kwargs={"folder": tmp_path})
        assert factory.spaces == (Counter.observation_space, Counter.action_space), kind
    assert len(events(tmp_path, "closed")) == len(events(tmp_path, "made")) >= len(KINDS)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {"kwargs": {"max_episode_steps": 3}}),
        ("CartPole-v1", {"kwargs": {"max_episode_steps": 3}, "native_vector": False}),
        ("CartPole-v1", {"kwargs": {"max_episode_steps": 3, "disable_env_checker": False}}),
        ("tests.envs.fakes:Counter", {"kwargs": {"length": 3}}),
        (KINDS["SameStep"], {"kwargs": {"length": 3}}),
    ],
)
def test_kwargs_reach_the_env(env, options):
    assert steps_to_first_end(EnvFactory(env, **options).make(2)) == 3


def test_a_module_in_the_current_directory_can_give_a_factory_or_register_an_id(tmp_path, monkeypatch):
    (tmp_path / "my_local_envs.py").write_text(
        "import gymnasium\nfrom tests.envs.fakes import Counter\n"
        "def make(): return Counter(length=2)\n"
        "gymnasium.register('MyLocal-v0', Counter, kwargs={'length': 4})\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    try:
        registered = EnvFactory("my_local_envs:MyLocal-v0")
        assert steps_to_first_end(EnvFactory("my_local_envs:make").make(1)) == 2
    finally:
        gym.registry.pop("MyLocal-v0", None)
        sys.modules.pop("my_local_envs", None)
    assert steps_to_first_end(pickle.loads(pickle.dumps(registered)).make(1)) == 4  # As on a worker, without the id.


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Cartpole-v1", "did you mean 'CartPole-v1'"),
        ("CartPole", "did you mean 'CartPole-v1'"),
        ("Pong-v5", "did you mean 'ALE/Pong-v5'"),
        ("no_such_module:make", "there is no module 'no_such_module'"),
        ("envs.py:make", "for my_code.py write my_code:name"),
        ("tests.envs.fakes:Countr", "did you mean 'Counter'"),
        ("tests.envs.fakes:Missing-v0", "unknown env 'Missing-v0'"),
        ("tests.envs.fakes:KINDS", "must be a Gymnasium id"),
        (3, "must be a Gymnasium id"),
        (Counter(), "not an env"),
    ],
)
def test_a_bad_name_is_refused_at_once(env, message):
    with pytest.raises(ConfigError, match=message):
        EnvFactory(env)


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("CartPole-v1", {"colour": 1}, r"could not make CartPole-v1.*colour"),
        ("CartPole-v1", {"num_envs": 4}, "set envs_per_worker"),
        (lambda: None, {}, r"NoneType is not a gymnasium\.Env"),
        (lambda: KINDS["NextStep"](2), {}, "Give the factory a num_envs parameter"),
        (lambda num_envs: Counter(), {}, "must return a vector env of that many"),
        (lambda num_envs: KINDS["NextStep"](num_envs + 1), {}, "must return a vector env of that many"),
    ],
)
def test_a_bad_factory_says_what_to_change(env, kwargs, message):
    with pytest.raises(ConfigError, match=message):
        _ = EnvFactory(env, kwargs=kwargs).spaces


def test_envs_that_were_made_are_closed_when_a_later_one_cannot_be(tmp_path):
    lengths = [1, 2]
    with pytest.raises(IndexError):
        EnvFactory(lambda: Counter(lengths.pop(), tmp_path)).make(3)
    assert len(events(tmp_path, "closed")) == 2


def test_an_old_style_reset_is_explained():
    class Old(Counter):
        def reset(self, seed=None):
            return np.zeros(4)

    with pytest.raises(TypeError, match=r"reset\(\) must return \(observation, info\)"):
        steps_to_first_end(EnvFactory(Old).make(1))
