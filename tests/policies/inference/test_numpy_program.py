"""A small policy runs in NumPy. XLA is the known answer."""

import functools
import sys

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from numpy.testing import assert_allclose

import flowrl
from flowrl.policies.inference import numpy_program
from flowrl.policies.inference.numpy_program import NumpyProgram
from flowrl.policies.weights import Weights
from flowrl.rollout.acting import Actor

VECTOR, TORQUES = Box(-3, 3, (5,), np.float64), Box(-1, 1, (2,))
NESTED = Dict(position=VECTOR, door=Discrete(3, start=1))
ROWS = 16


def actor_for(observations, actions, network, exploration=None, seed=0):
    policy = flowrl.Policy(flowrl.Spaces(observations, actions), network, exploration=exploration, normalize_obs=True)
    policy.start()
    return Actor(policy, ROWS, seed), policy


def random_weights(policy, rng):
    params = {path: rng.normal(0, 0.2, like.shape).astype(like.dtype) for path, like in policy.model.shapes.items()}
    return Weights(0, params, {name: value + 0.5 for name, value in policy.scales().items()})


@pytest.mark.parametrize(
    ("observations", "actions", "network", "exploration", "masked"),
    [
        (VECTOR, Discrete(3), flowrl.ActorCritic, None, False),
        (NESTED, Discrete(3), flowrl.ActorCritic, None, True),
        (VECTOR, TORQUES, flowrl.ActorCritic, None, False),
        (VECTOR, MultiDiscrete([3, 3]), flowrl.ActorCritic, None, False),
        (VECTOR, Discrete(3), flowrl.QNetwork, flowrl.EpsilonGreedy(), True),
        (
            VECTOR,
            TORQUES,
            functools.partial(flowrl.QActorCritic, hidden_sizes=(8,)),
            flowrl.RandomAtFirst(env_steps=1),
            False,
        ),
    ],
)
def test_numpy_acts_as_the_compiled_policy_does(observations, actions, network, exploration, masked, monkeypatch):
    def acted():
        actor, policy = actor_for(observations, actions, network, exploration)
        rng, space, rows = np.random.default_rng(0), gym.vector.utils.batch_space(observations, ROWS), []
        space.seed(0)
        for greedy in (False, True, False):  # Each time with new weights, which the program must take up.
            actor.load(random_weights(policy, rng), np.resize(np.float32([0, 0.5]), ROWS))
            mask = np.eye(3, dtype=bool)[rng.integers(3, size=(2, ROWS))].any(axis=0) if masked else None
            rows.append(actor.act(space.sample(), np.zeros(ROWS, bool), greedy=greedy, mask=mask))
        return rows, [program is not None for program in actor._programs.values()]

    ours, in_numpy = acted()
    monkeypatch.setattr(NumpyProgram, "of", lambda *arguments: None)
    compiled, _ = acted()
    assert in_numpy == [True, True]
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5, strict=True), ours, compiled)


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: jnp.sort(x),
        lambda w, x: jax.lax.reshape(x, (2, 3), dimensions=(1, 0)),
        lambda w, x: (x * 3).astype(jnp.int32),  # The two cut off what is out of range differently.
        lambda w, x: jax.lax.div(x.argmax(0), jnp.int32(2)),
        lambda w, x: jax.debug.print("{}", x) or x,
        lambda w, x: jnp.tile(x, (300, 1)) @ jnp.ones((3, 1000)),
        lambda w, x: functools.reduce(lambda y, _: jnp.tanh(y), range(100), x),
    ],
)
def test_what_is_unknown_unlike_or_large_is_left_to_xla(function):
    assert NumpyProgram.of(function, np.float32(1), np.ones((2, 3), np.float32)) is None


def test_an_unknown_operation_that_no_output_needs_does_not_count():
    program = NumpyProgram.of(lambda w, x: (jnp.sort(x), jnp.exp(w) * x)[1], np.float32(0), np.float32([1, 2]))
    assert program.bind(np.float32(np.log(3)))
    assert not program.bind({"other": np.float32(5)})
    assert_allclose(program(np.float32([2, 3e38])), [6, np.inf], rtol=1e-6)


def scaled(w, x):
    return jnp.exp(w) * x


def fail(*arguments):
    raise KeyError("as after a new JAX")


@pytest.mark.parametrize("broken", ["a parameter", "a name", "an operation", "binding", "running"])
def test_any_failure_to_read_a_trace_leaves_it_to_xla(broken, monkeypatch):
    if broken == "a parameter":
        monkeypatch.setitem(numpy_program._CALLS, "jit", "renamed")
    elif broken == "a name":
        monkeypatch.setitem(sys.modules, "jax.extend.core", None)
    elif broken == "an operation":
        monkeypatch.setattr(numpy_program, "_in_numpy", fail)
    else:
        monkeypatch.setitem(numpy_program._ELEMENT_WISE, "exp" if broken == "binding" else "mul", fail)
    assert NumpyProgram.of(jax.jit(scaled), np.float32(0), np.float32([1, 2])) is None


@pytest.mark.parametrize(("name", "operation"), [("exp", np.exp), ("mul", np.multiply)])
def test_a_program_that_fails_later_goes_on_in_xla_with_the_latest_weights(name, operation, monkeypatch):
    working = [operation]
    monkeypatch.setitem(numpy_program._ELEMENT_WISE, name, lambda *operands: working[0](*operands))
    program = NumpyProgram.of(scaled, np.float32(0), np.float32([1, 2]))
    working[0] = fail
    for factor in (3, 5):
        assert program.bind(np.float32(np.log(factor)))
        result = program(np.float32([1, 2]))
        assert isinstance(result, np.ndarray)
        assert_allclose(result, [factor, 2 * factor], rtol=1e-6)
