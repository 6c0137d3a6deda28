"""Observations, action bounds and normalizers at the edges of their ranges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from numpy.testing import assert_allclose

import flowrl
from flowrl import Batch, Policy, Spaces, Weights
from flowrl.envs.previous import Previous
from flowrl.policies.encoding.actions import ActionDecoder, warn_of_bounds
from flowrl.policies.encoding.narrowing import Narrowing
from flowrl.policies.inference import numpy_program
from flowrl.policies.inference.runner import PolicyRunner
from flowrl.policies.moments import Moments, to_start_from
from flowrl.policies.timeline import Timeline

FLOAT_MAX = np.finfo(np.float32).max


class Echo(nnx.Module):
    def __init__(self, *spaces_and_rngs):
        pass

    def __call__(self, inputs):
        return flowrl.Outputs(flowrl.Deterministic(jnp.concatenate(jax.tree.leaves(inputs.obs), axis=-1)))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_policy_acts_on_large_observations_in_numpy_and_compiled(compiled, monkeypatch):
    space = Tuple([Box(0, 2**41, (1,), np.int64), MultiDiscrete([2], start=[2**32 - 1])])
    policy = Policy(Spaces(space, Box(-1, 1, (3,))), Echo)
    obs, levels = (np.array([[2**40]]), np.array([[2**32]])), np.zeros(1, np.float32)
    if compiled:
        monkeypatch.setattr(numpy_program, "MAX_STEPS", 0)
    runner = PolicyRunner(policy, 1, 0)
    fields, _ = runner.act(runner.load(Weights(0, {}, {})), obs, levels=levels, greedy=True)
    assert fields["action"].tolist() == [[2**40, 0, 1]]


@pytest.mark.parametrize(
    ("box", "action", "words"),
    [
        (Box(-FLOAT_MAX, FLOAT_MAX, (1,)), 3, "count as none"),
        (Box(0, np.finfo(np.float64).max, (1,), np.float64), 3, "count as none"),
        (Box(-np.inf, np.inf, (1,), np.int64), 3, "count as none"),
        (Box(-1e9, 1e9, (1,)), 1e9, "very wide"),
        (Box(5, np.inf, (1,)), 5, "open on one side"),
        (Box(0, np.inf, (1,)), 3, None),
        (Box(-np.inf, np.inf, (1,)), 3, None),
        (Box(-100, 100, (1,)), 100, None),
    ],
)
def test_bounds_that_stand_for_none_do_not_scale_actions_and_odd_ones_are_named(box, action, words, caplog):
    decoded = ActionDecoder(box).decode(np.float32([[3]]))
    assert decoded.item() == action
    assert 1 <= Previous(Discrete(2), box).encode(decoded).item() <= 5
    warn_of_bounds("policy", Dict(force=box))
    assert (
        caplog.text == "" if words is None else "bounds of action_space/force" in caplog.text and words in caplog.text
    )


@pytest.mark.parametrize(("updates", "samples", "fixed"), [(5, 0, True), (0, 0, False), (5, 1, False)])
def test_a_policy_that_was_trained_without_statistics_goes_on_without(updates, samples, fixed, caplog):
    saved = Moments.empty()._replace(samples=samples)._asdict()
    started = to_start_from("policy", {"obs": saved, "return": saved}, updates)
    after = {name: Moments(**moments).merge(Moments.of(np.array([1e9, 3e9]))) for name, moments in started.items()}
    assert ((after["obs"].mean, after["obs"].variance) == (0, 1)) == fixed
    assert after["return"].mean > 0
    assert len(caplog.records) == 2 * fixed


def test_advantages_and_memory_work_in_64_bit_mode():
    def both(fields):
        batch = Batch.unchecked(fields)
        states = Timeline.of(batch).scan(lambda state, row: (state + row,) * 2, jnp.zeros(()), jnp.ones((3, 1)))
        values = jnp.zeros((3, 1), jnp.float32)
        return flowrl.vtrace(batch, values, jnp.zeros((2, 1)), gamma=0.5)[0], states

    batch = Batch(obs=np.zeros((3, 1)), reward=np.ones((2, 1), np.float32), state=np.zeros((2, 1), np.float32))
    with jax.enable_x64(True):
        targets, states = jax.device_get(jax.jit(both)(batch.fields))
    assert_allclose(targets[:, 0], [1.5, 1])
    assert_allclose(states[:, 0], [1, 2, 3])


@pytest.mark.parametrize(
    ("stamps", "x64", "warnings"),
    [
        ([1.7e9 + 5, 0], False, 1),
        ([1.7e9 + 5, 0], True, 0),
        ([0.1, 1.7e9 + 5], False, 0),  # Only in filler.
        ([1.7e9, 0], False, 0),  # float32 holds it.
        ([1 - 1e-12, 0], False, 0),
        ([np.inf, 0], False, 0),
    ],
)
def test_a_float64_field_whose_whole_numbers_change_in_float32_is_named_once(stamps, x64, warnings, caplog):
    batch = Batch(obs=np.zeros((2, 2, 1)), reward=[[0.0, 0.0]], valid=[[1, 0]], info={"stamp": np.array([stamps])})
    narrowing = Narrowing(Box(-1, 1, (1,)))
    with jax.enable_x64(x64):
        assert narrowing.batch(batch) is narrowing.batch(batch) is batch
    assert caplog.text.count("'info/stamp' has float64 values") == warnings
