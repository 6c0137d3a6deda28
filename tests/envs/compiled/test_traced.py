"""What flowrl takes from a compiled env, and what it says about one that cannot be compiled."""

import dataclasses
import functools
import math
import random

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flowrl
from flowrl.cli.main import main
from flowrl.envs.compiled.traced import TracedEnv
from flowrl.envs.notices import EnvContractError
from tests.envs.compiled.toys import Counter, changed
from tests.plans.toys import Linear


def with_reward(function):
    return changed(lambda env, state, obs, reward, *rest: (state, obs, function(env, reward), *rest))


def with_state(function):
    return changed(lambda env, state, *rest: (function(state), *rest))


def counting(env, *results):
    env.calls = 1
    return results


def holding(make, use):
    """An env whose attribute `held` is made by `make(env)`, and whose reward is `use(held)`."""

    class Holding(with_reward(lambda env, reward: use(env.held))):
        def __init__(self):
            super().__init__()
            self.held = make(self)

    return Holding


FAULTS = {
    "draws from np.random.*jax.random": with_reward(lambda env, reward: np.random.normal()),
    "draws from Python's random": with_reward(lambda env, reward: random.random()),
    "draws from self.held.*jax.random": holding(lambda env: np.random.default_rng(0), lambda rng: rng.normal()),
    "changes self.held, which would": holding(lambda env: [], lambda seen: seen.append(1) or 0),
    "changes self.held.*in the state": holding(lambda env: np.zeros(1), lambda calls: np.add(calls, 1, calls)),
    r"not read from info\['action_mask'\].*a Dict": changed(lambda env, *all: (*all[:4], {"action_mask": [1, 0]})),
    r"not read from action_masks\(\)": changed(action_masks=lambda env: [True, False]),
    "a Python if.*test_traced.py, line.*jnp.where": with_reward(lambda env, reward: 1 if reward > 0 else 0),
    "a Python if.*float attributes are traced": with_reward(lambda env, reward: 1 if env.length > 0 else 0),
    "given to NumPy.*use jax.numpy": with_reward(lambda env, reward: np.sin(reward)),
    "needed as a Python number": with_reward(lambda env, reward: math.sin(reward)),
    "indexes a list": with_reward(lambda env, reward: [1, 2][reward.astype(int)]),
    "shape depends on its values": with_state(lambda state: state[state > 0]),
    r"step\(\) raised KeyError: 'x' .*test_traced.py": with_reward(lambda env, reward: {}["x"]),
    r"the shape \(2,\) for reward": with_reward(lambda env, reward: jnp.ones(2)),
    r"state has the shape \(2,\) after reset\(\), but \(4,\) after step": with_state(lambda state: jnp.tile(state, 2)),
    r"state is only in what reset\(\) returns": with_state(lambda state: {"new": state}),
    r"reset\(\) returned a str as state": changed(reset=lambda env, state, obs: ("start", obs)),
    r"reset\(\) returned no tuple; return \(state, obs\)": changed(reset=lambda env, state, obs: obs),
    r"returned 6 values; return \(state, obs, reward, terminated, info\)": changed(lambda env, *all: (*all, {})),
    r"obs has the shape \(1,\), but its space needs": changed(lambda env, state, obs, *rest: (state, obs[:1], *rest)),
    "obs holds floats, but its space is Multi": changed(observation_space=gym.spaces.MultiDiscrete([9, 9])),
    "but its space is a Dict": changed(observation_space=gym.spaces.Dict(x=Counter.observation_space)),
    "sets self.calls, which would happen only once": changed(counting),
    "a NoneType as its info": changed(lambda env, *all: (*all[:4], None)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_the_env_and_its_cause(message):
    with pytest.raises(EnvContractError, match=f"^my_env: .*{message}"):
        TracedEnv(FAULTS[message](), "my_env")


def test_train_and_check_env_give_that_message_without_jaxs_own(capsys, tmp_path):
    env = f"{__name__}:Branching"
    for command in (["check-env", env], ["train", "ppo", "--env", env, "--run-dir", str(tmp_path / "run")]):
        assert main(command) != 0
        said = "".join(capsys.readouterr())
        assert "Branching: step() cannot be compiled, because a Python if" in said
        assert "Tracer" not in said
        assert "JAX_TRACEBACK_FILTERING" not in said


Branching = with_reward(lambda env, reward: 1 if reward > 0 else 0)


def calling_back(env, reward):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), np.float32), reward)


@pytest.mark.parametrize(
    ("env", "compiled", "message"),
    [
        (with_reward(calling_back), True, r"Changed: step\(\), under jax.vmap, raised .*vmap_method"),
        (Branching, False, r"failed: [^ ]*Changed: step\(\) cannot be compiled"),
    ],
)
def test_a_fault_that_sampling_finds_names_the_env_once(env, compiled, message):
    factory = flowrl.EnvFactory(env, native_vector=compiled)
    workers = flowrl.RolloutWorkers(factory, flowrl.Policy(factory, Linear), envs_per_worker=2)
    with pytest.raises(flowrl.StageError, match=message):
        next(iter(flowrl.ParallelRollouts(workers, fragment_length=2) | flowrl.SyncGather()))


def test_a_state_that_begins_as_an_integer_goes_on_as_a_float():
    class Halves(Counter):
        def reset(self, key):
            return {"x": 0}, [0, 0]

        def step(self, key, state, action):
            state["x"] += 0.5
            return state, [state["x"], 0], 0, False, {}

    env = flowrl.EnvFactory(Halves).make_single(0, 0)
    env.reset(seed=0)
    assert [env.step(0)[0][0] for _ in range(3)] == [0.5, 1, 1.5]


def test_only_a_change_of_a_constant_needs_a_new_trace():
    @dataclasses.dataclass(frozen=True)
    class Frozen(flowrl.JaxEnv):
        observation_space, action_space = Counter.observation_space, Counter.action_space
        reset, step = Counter.reset, Counter.step
        length: float = 5.0
        max_episode_steps: int = 9
        size: int = 2

    env = TracedEnv(Frozen(), "my_env")
    changes = [("length", 7), ("max_episode_steps", 3), ("size", 2), ("size", 3), ("size", 3)]
    assert [env.set_attribute(*change) for change in changes] == [False, False, False, True, False]
    assert env.parameters == {"length": 7, "max_episode_steps": 3}
    assert env.parameters["length"].dtype == np.float32
    with pytest.raises(flowrl.ConfigError, match="no attribute 'lenght'; did you mean 'length'"):
        env.set_attribute("lenght", 1)
    with pytest.raises(flowrl.ConfigError, match="'length' holds floats, so it cannot be 'long'"):
        env.set_attribute("length", "long")


@pytest.mark.parametrize(
    "env",
    [
        holding(lambda env: {}, lambda cache: cache.setdefault("pay", 3)),
        changed(
            lambda env, state, obs, reward, *rest: (state, obs, env.pay, *rest),
            pay=functools.cached_property(lambda env: 3),
        ),
    ],
)
def test_an_env_may_fill_a_cache(env):
    view = flowrl.EnvFactory(env).make_single(0, 0)
    view.reset(seed=0)
    assert view.step(0)[1] == 3


def length_of(env):
    return env.length


@pytest.mark.parametrize(
    "make",
    [
        lambda env: lambda: env.length,
        lambda env: jax.jit(lambda: env.length),
        lambda env: jax.jit(length_of.__get__(env)),
        lambda env: functools.partial(length_of, env),
    ],
)
def test_a_parameter_that_a_function_would_not_see_is_refused(make):
    env = TracedEnv(holding(make, lambda pay: pay())(), "my_env")
    with pytest.raises(flowrl.ConfigError, match=r"Holding\.held is a function that holds the env itself"):
        env.set_attribute("length", 7)
    assert env.parameters["length"] == 5


def test_a_function_that_does_not_hold_the_env_is_no_obstacle():
    env = TracedEnv(holding(lambda env: jax.jit(jnp.sin), lambda sin: sin(1.0))(), "my_env")
    assert env.set_attribute("length", 7) is False


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Counter(), "not an env"),
        (changed(action_space=None), "has no action_space"),
        (lambda env_index: Counter(), "takes env_index"),
    ],
)
def test_what_cannot_be_made_is_refused(env, message):
    with pytest.raises(flowrl.ConfigError, match=message):
        _ = flowrl.EnvFactory(env).spaces


def test_gymnasium_wrappers_work_but_not_in_compiled_code(caplog):
    factory = flowrl.EnvFactory(Counter, wrappers=[lambda env: gym.wrappers.TransformReward(env, lambda r: -r)])
    assert (factory.compiled, flowrl.EnvFactory(lambda: Counter()).compiled) == (False, True)
    assert "wrappers are Python code" in caplog.text
    env = factory.make_single(0, 0)
    env.set_wrapper_attr("length", 2)
    env.reset(seed=0)
    assert [env.step(0)[1:] for _ in range(2)] == [(-1, False, False, {"cost": 10}), (-2, True, False, {"cost": 20})]


def test_no_cast_is_watched_where_the_dtypes_fit():
    assert TracedEnv(Counter(), "my_env").shapes.lost == {}
