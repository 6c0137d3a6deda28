"""`PolicyFunctions.act` gives the same wherever it is used: traced in a loop, on a worker and over a batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl.policies.functions import Noise, PolicyFunctions, RecurrentState
from flowrl.policies.inference.runner import NOISE_STEPS, PolicyRunner
from flowrl.policies.network import unroll

STEPS, ROWS, SEED = 4, 3, 7
LEVELS = np.zeros(ROWS, np.float32)
OBS = np.random.default_rng(0).normal(size=(STEPS + 1, ROWS, 2)).astype(np.float32)
IS_FIRST = np.array([[1, 1, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]], bool)
MASK = np.broadcast_to(~np.eye(ROWS, dtype=bool), (STEPS + 1, ROWS, 3))


@pytest.fixture(scope="module", params=["none", "gru"])
def scanned(request):
    """A policy, its weights, and the fields of some steps that were taken in one `lax.scan`."""
    network = functools.partial(flowrl.ActorCritic, hidden_sizes=(4,), memory=request.param, memory_size=2)
    policy = flowrl.Policy(flowrl.Spaces(Box(-9, 9, (2,)), Discrete(3)), network)
    model, rng = policy.model, np.random.default_rng(0)
    params = {path: rng.normal(size=like.shape).astype(like.dtype) for path, like in model.shapes.items()}
    weights, functions = flowrl.Weights(0, params, {}), PolicyFunctions(model, policy.exploration)

    def step(arrays, row):
        obs, is_first, mask, key = row
        state = None if arrays is None else RecurrentState(arrays, is_first)
        return functions.act(weights.arrays(), obs, state, mask, Noise(functions.draw(key, ROWS), LEVELS))[::-1]

    keys = jax.random.split(jax.random.wrap_key_data(jnp.uint32([SEED, 0])), NOISE_STEPS)[:STEPS]
    _, fields = jax.lax.scan(step, model.initial_state(params, ROWS), (OBS[:-1], IS_FIRST[:-1], MASK[:-1], keys))
    return policy, weights, jax.device_get(fields)


def test_a_runner_acts_as_a_compiled_loop_does(scanned):
    policy, weights, wanted = scanned
    runner, state, rows = PolicyRunner(policy, ROWS, SEED), None, []
    loaded = runner.load(weights)
    for t in range(STEPS):
        fields, state = runner.act(
            loaded, OBS[t], levels=LEVELS, greedy=False, mask=MASK[t], state=state, is_first=IS_FIRST[t]
        )
        rows.append(fields)
    got = jax.tree.map(lambda *steps: np.stack(steps), *rows)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5, strict=True), got, wanted)
    assert (got["action"] != np.arange(ROWS)).all()


def test_the_forward_pass_over_a_batch_gives_the_probabilities_of_acting(scanned):
    policy, weights, fields = scanned
    valid = np.ones((STEPS, ROWS), bool)
    batch = flowrl.Batch.unchecked({**fields, "obs": OBS, "is_first": IS_FIRST, "action_mask": MASK, "valid": valid})
    log_prob = policy.model.compile(lambda module, seen: unroll(module, seen).distribution.log_prob(seen.action))
    assert_allclose(log_prob(weights, batch), fields["log_prob"], atol=1e-5)


def test_a_runner_compiles_once_and_keeps_the_state_of_rows_that_are_not_ready(scanned, caplog):
    policy, weights, _ = scanned
    runner, ready = PolicyRunner(policy, ROWS, SEED), np.array([True, False, True])
    runner.warm_up(OBS[0], ready)
    act = functools.partial(runner.act, runner.load(weights), levels=LEVELS, greedy=False)
    with jax.log_compiles():
        _, before = act(OBS[0], is_first=IS_FIRST[0], ready=IS_FIRST[0])
        _, after = act(OBS[1], state=before, is_first=IS_FIRST[1], ready=ready)
    assert "Compiling" not in caplog.text
    jax.tree.map(lambda a, b: assert_array_equal((np.asarray(a) != b).any(axis=1), ready), before, after)
