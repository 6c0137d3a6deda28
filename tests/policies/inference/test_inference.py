"""Every `Inference` gives what the policy's function gives."""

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
from flowrl.policies import backend, jax_compat
from flowrl.policies.functions import Noise, PolicyFunctions, RecurrentState
from flowrl.policies.inference import numpy_program
from flowrl.policies.inference.fastest import WithFallback, fastest_inference
from flowrl.policies.inference.in_numpy import NumpyInference
from flowrl.policies.inference.xla import XlaInference
from flowrl.policies.weights import WeightArrays

VECTOR, TORQUES = Box(-3, 3, (5,), np.float64), Box(-1, 1, (2,))
NESTED = Dict(position=VECTOR, door=Discrete(3, start=1))
ROWS = 16
INFERENCES = {
    "numpy": NumpyInference,
    "xla": lambda act: XlaInference(act, backend.cpu_device()),
    "with fallback": lambda act: WithFallback(NumpyInference(act), XlaInference(act, backend.cpu_device())),
}
POLICIES = {
    "categorical": (VECTOR, Discrete(3), flowrl.ActorCritic, None),
    "nested, masked": (NESTED, Discrete(3), flowrl.ActorCritic, None),
    "gaussian": (VECTOR, TORQUES, flowrl.ActorCritic, None),
    "factored": (VECTOR, MultiDiscrete([3, 3]), flowrl.ActorCritic, None),
    "epsilon, masked": (VECTOR, Discrete(3), flowrl.QNetwork, flowrl.EpsilonGreedy()),
    "squashed": (
        VECTOR,
        TORQUES,
        functools.partial(flowrl.QActorCritic, hidden_sizes=(8,)),
        flowrl.RandomAtFirst(env_steps=1),
    ),
}
every_inference = pytest.mark.parametrize("make", INFERENCES.values(), ids=INFERENCES)


@functools.cache
def calls_of(name):
    """A policy's functions, and three calls with their known answers, each with weights of its own."""
    observations, actions, network, exploration = POLICIES[name]
    policy = flowrl.Policy(flowrl.Spaces(observations, actions), network, exploration=exploration, normalize_obs=True)
    policy.start()
    functions, rng, calls = PolicyFunctions(policy.model, policy.exploration), np.random.default_rng(0), []
    space = gym.vector.utils.batch_space(observations, ROWS)
    space.seed(0)
    draws = jax.eval_shape(lambda key: functions.draw(key, ROWS), jax.random.key(0))

    def like(shapes):
        return jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype(leaf.dtype), shapes)

    for greedy in (False, True, False):
        weights = WeightArrays(like(policy.model.shapes), {key: one + 0.5 for key, one in policy.scales().items()})
        mask = np.eye(3, dtype=bool)[rng.integers(3, size=(2, ROWS))].any(axis=0) if "masked" in name else None
        noise = None if greedy else Noise(like(draws), np.resize(np.float32([0, 0.5]), ROWS))
        inputs = policy.model.narrowing.observations(space.sample()), None, mask, noise
        calls.append((weights, inputs, jax.device_get(jax.jit(functions.act)(weights, *inputs))))
    return functions, calls


@every_inference
@pytest.mark.parametrize("name", POLICIES)
def test_weights_that_are_loaded_together_each_act_as_the_function_does(make, name):
    functions, calls = calls_of(name)
    inference = make(functions.act)
    loaded = [inference.load(weights) for weights, _, _ in calls]
    for act, (_, inputs, wanted) in 2 * list(zip(loaded, calls, strict=True)):
        got = act(*inputs)
        assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(got[0]))
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5, strict=True), got, wanted)


@jax.jit
def scaled(weights, obs, state, mask, noise):
    return {"action": jnp.exp(weights.params["log"]) * obs}, None if state is None else state.arrays + obs


def scale_by(factor, **others):
    return WeightArrays({"log": np.float32(np.log(factor)), **others}, {})


def assert_scales(inference, factor, **others):
    fields, _ = inference.load(scale_by(factor, **others))(np.float32([1, 2]), None, None, None)
    assert isinstance(fields["action"], np.ndarray)
    assert_allclose(fields["action"], [factor, 2 * factor], rtol=1e-6)


@every_inference
def test_loading_other_weights_traces_nothing(make):
    traces = []
    inference = make(lambda *arguments: traces.append(1) or scaled(*arguments))
    for factor in (3, 5):
        assert_scales(inference, factor)
    assert len(traces) == 1


@every_inference
def test_weights_may_differ_in_which_arrays_they_hold(make):
    inference = make(scaled)
    assert_scales(inference, 3)
    assert_scales(inference, 5, constant=np.float32(7))


@every_inference
def test_the_state_of_one_call_goes_into_the_next(make):
    act, state = make(scaled).load(scale_by(1)), np.float32([0, 10])
    for _ in range(2):
        _, state = act(np.float32([1, 2]), RecurrentState(state, np.zeros(2, bool)), None, None)
    assert np.asarray(state).tolist() == [2, 14]


def test_a_small_policy_is_not_compiled(monkeypatch):
    functions, calls = calls_of("categorical")
    monkeypatch.setattr(XlaInference, "load", fail)
    for weights, inputs, wanted in calls:
        assert fastest_inference(functions).load(weights)(*inputs)[0].keys() == wanted[0].keys()


def fail(*arguments):
    raise KeyError("as after a new JAX")


@pytest.mark.parametrize("broken", ["a parameter", "a name", "an operation", "binding", "running"])
def test_any_failure_to_read_a_trace_leaves_it_to_xla(broken, monkeypatch):
    if broken == "a parameter":
        monkeypatch.setitem(jax_compat.CALLS, "jit", "renamed")
    elif broken == "a name":
        monkeypatch.setitem(sys.modules, "jax.extend.core", None)
    elif broken == "an operation":
        monkeypatch.setattr(numpy_program, "_in_numpy", fail)
    else:
        monkeypatch.setitem(numpy_program._ELEMENT_WISE, "exp" if broken == "binding" else "mul", fail)
    with pytest.raises((KeyError, ImportError)):
        assert_scales(NumpyInference(scaled), 3)
    assert_scales(INFERENCES["with fallback"](scaled), 3)


@pytest.mark.parametrize(("name", "operation"), [("exp", np.exp), ("mul", np.multiply)])
def test_a_program_that_fails_later_goes_on_in_xla_with_the_latest_weights(name, operation, monkeypatch):
    working = [operation]
    monkeypatch.setitem(numpy_program._ELEMENT_WISE, name, lambda *operands: working[0](*operands))
    inference = INFERENCES["with fallback"](scaled)
    assert_scales(inference, 2)
    working[0] = fail
    for factor in (3, 5):
        assert_scales(inference, factor)
