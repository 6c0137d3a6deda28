import functools
import subprocess
import sys
import threading
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from flowrl.cli.main import main
from flowrl.envs.suites.pettingzoo import ZooEnv
from tests.envs.fakes import Masked, Nested, in_every_mode
from tests.envs.multi_agent_fakes import Staggered, Unlike

ZEROS = np.zeros(2, np.float32)


class Sound(gym.Env):
    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)
    second = types.MappingProxyType({})  # What the second step returns instead.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        usual = {"obs": self.observe(), "reward": 1.0, "terminated": self.steps == 3, "truncated": False, "info": {}}
        return tuple({**usual, **(self.second if self.steps == 2 else {})}.values())

    def observe(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)


def changed(**attributes):
    return type("Changed", (Sound,), attributes)


def at_step_2(**returned):
    return changed(second=returned)


def always(space, obs):
    return changed(observation_space=space, observe=lambda self: obs)


@pytest.fixture
def check(monkeypatch, capsys):
    def run(env, *flags):
        monkeypatch.setitem(sys.modules, "checked", types.SimpleNamespace(make=env))
        status = main(["check-env", "checked:make", "--max-episode-steps", "20", *flags])
        return status, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("env", "masks"),
    [
        (Sound, "none"),
        *((env, "none") for env in in_every_mode(Nested).values()),
        *((env, "from info") for env in in_every_mode(functools.partial(Masked, final="missing")).values()),
        (functools.partial(Masked, source="tuple"), "from info"),
        (functools.partial(Masked, source="observation", final="empty"), "from the observation"),
    ],
)
def test_a_sound_env_gets_a_summary_and_only_allowed_actions(env, masks, check):
    status, out = check(env)
    assert (status, "advice" in out) == (0, False), out
    assert f"action masks  {masks}\n" in out
    assert "episodes      5, of" in out
    assert "steps a second" in out


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: 1 / 0, "making the env raised ZeroDivisionError"),
        (lambda: None, "NoneType is not a gymnasium.Env"),
        (type("Old", (type("Env", (), {"__module__": "gym.core"}),), {}), "an env of the old Gym"),
        (lambda: in_every_mode(Nested)["NextStep"](2), "Give the factory a num_envs parameter"),
        (changed(action_space=None), "the env has no action_space"),
        (changed(observation_space=spaces.Dict(name=spaces.Text(5))), "observation_space/name is Text"),
        (changed(reset=lambda self: ZEROS), "Declare reset(self, *, seed=None, options=None)"),
        (changed(reset=lambda self, seed: ZEROS), "reset() returned one ndarray, as in the old Gym API"),
        (changed(step=lambda self, action: (ZEROS, 0, False, {})), "4 values, as in the old Gym API"),
        (changed(step=lambda self, action: [][0]), "step() raised IndexError"),
        (at_step_2(obs=np.zeros(3)), "shape (3,), but its space needs the shape (2,) (at step 2 of episode 1)"),
        (at_step_2(obs=np.float32([0, 7])), "obs[1] is 7, outside its space's range of -1 to 1"),
        (at_step_2(obs=np.float32([0, np.nan])), "obs holds a NaN"),
        (always(spaces.Discrete(3, start=-1), 2), "obs is 2, outside its space's range of -1 to 1"),
        (always(spaces.Box(0, 9, (1,), int), [0.5]), "obs holds fractions"),
        (always(spaces.Dict(a=spaces.Discrete(2)), {"b": 0}), "obs lacks the key 'a'"),
        (always(spaces.Discrete(2), None), "obs holds object values"),
        (at_step_2(reward=np.ones(1)), "not a single number"),
        (at_step_2(reward=np.nan), "the reward is nan"),
        (at_step_2(terminated=None), "terminated is None, not a bool"),
        (at_step_2(truncated=np.zeros(2, bool)), "Return bool(truncated)"),
        (at_step_2(info=None), "info is None, not a dict"),
        (at_step_2(info={"action_mask": [0, -1e9]}), "values other than 0 and 1"),
        (functools.partial(Masked, fault="short"), "has 2 entries, but Discrete(3) needs 3"),
        (functools.partial(Masked, fault="missing"), "info['action_mask'] is missing"),
        (at_step_2(info={"action_mask": [1, 1]}), "not at its first reset"),
        (functools.partial(Masked, fault="empty", source="observation"), "allows no action (at step 2"),
        (always(spaces.Dict(action_mask=spaces.MultiBinary(3)), {}), "obs['action_mask'] has 3 entries"),
        (functools.partial(lambda lock: Sound(), threading.Lock()), "cannot be sent to workers"),
    ],
)
def test_an_error_is_explained_once(env, message, check):
    status, out = check(env)
    assert status == 1
    assert message in out
    assert out.count("\nerror: ") == 1, out


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (at_step_2(obs=np.zeros(2)), "obs is float64, but its space is float32"),
        (at_step_2(truncated=0), "truncated is 0, not a bool"),
        (changed(observe=lambda self: np.random.default_rng().random(2, np.float32)), "the same seed and actions"),
        (changed(step=lambda self, action: (ZEROS, 0, False, False, {})), "had not ended after 20 steps"),
        (always(spaces.Box(0, 255, (16, 16, 3)), np.ones((16, 16, 3), np.float32)), "floats from 0 to 255"),
        (always(spaces.Dict(a=spaces.Discrete(2)), {"a": 0, "b": 0}), "keys that its space lacks: b"),
        (changed(action_space=spaces.Box(0, np.inf, (1,))), "action_space is unbounded"),
    ],
)
def test_advice_does_not_fail_the_check(env, message, check):
    status, out = check(env)
    assert status == 0
    assert message in out
    assert out.count("\nadvice: ") == 1, out


def test_kwargs_reach_the_env_and_bad_arguments_are_usage_errors(check, capsys):
    assert "2, of 6 to 6 steps" in check(Masked, "--env-kwargs", "{env_index: 2}", "--episodes", "2")[1]
    assert check(Sound, "--episodes", "0")[0] == 2
    assert main(["check-env", "Cartpole-v1"]) == 2
    assert "did you mean 'CartPole-v1'" in capsys.readouterr().err


def test_it_loads_neither_jax_nor_ray():
    script = (
        "import sys; from flowrl.cli.main import main\n"
        "sys.exit(main(['check-env', 'CartPole-v1']) or 'jax' in sys.modules or 'ray' in sys.modules)"
    )
    assert b"No errors." in subprocess.check_output([sys.executable, "-c", script])


def game(**methods):
    return type("Changed", (Staggered,), methods)


@pytest.mark.parametrize(
    ("env", "lines"),
    [
        (Staggered, ["all agents at once", "agent_0, agent_1, agent_2\n", "5, of 6 to 6 steps"]),
        (functools.partial(Staggered, ((0, 2), (1, 3)), fresh_ids=True), ["and 6 more", "5, of 3 to 3 steps"]),
        (Unlike, ["agent_0\n", "Discrete(3)", "agent_1\n", "from info"]),
        (ZooEnv("pettingzoo/classic/tictactoe-v3"), ["one agent at a time", "from the observation"]),
    ],
)
def test_a_sound_env_of_many_agents_gets_a_summary(env, lines, check):
    status, out = check(env)
    assert (status, "advice" in out) == (0, False), out
    assert [line for line in lines if line not in out] == []


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (game(pay=lambda self, agent, action: np.nan if agent == "agent_1" else 0), "nan (for agent_1, at step 1 of"),
        (game(observation_space=lambda self, agent: spaces.Box(0, 5, (2,))), "is 6, outside its space's range"),
        (game(action_space=lambda self, agent: None), "Return one of gymnasium.spaces"),
        (game(reset=lambda self, seed: {}), "must return (observations, infos)"),
        (game(step=lambda self, actions: [][0]), "step() raised IndexError"),
        (functools.partial(Staggered, ((1, 2),)), "no agent can act"),
    ],
)
def test_an_error_of_an_env_of_many_agents_is_explained_once(env, message, check):
    status, out = check(env)
    assert (status, out.count("\nerror: ")) == (1, 1), out
    assert message in out
