"""What a learner does for a GPU's sake, done here on the CPU."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose

import flowrl
from flowrl.learning import devices
from tests.learning.on_devices import run
from tests.learning.test_learner import climb, make, numbers, paying
from tests.plans.toys import same


@pytest.fixture
def in_place(monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)


@pytest.mark.parametrize("case", ["blocks", "row_minibatches"])
def test_updating_in_place_gives_the_same(case, request):
    ordinary = run(case, 1)["values"]
    request.getfixturevalue("in_place")
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), run(case, 1)["values"], ordinary)


@pytest.mark.usefixtures("in_place")
def test_the_old_state_is_given_up_but_snapshots_and_saved_states_stay():
    with make(optimizer=optax.sgd(1.0, momentum=0.5)) as learner:
        learner.keep_target(every_updates=1, tau=0.5)
        old = learner.state
        learner.train(paying([[2.0]]))
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves((old.params["actor"], old.optimizers)))
        weights, saved, module = learner.weights(), learner.get_state(), learner.module()
        learner.train(paying([[np.nan]], valid=[[0]]))
        learner.train(paying([[5.0]]))
        assert (weights.params["actor"], saved["params"]["actor"], module.actor[...]) == (2, 2, 2)
        assert (learner.updates, numbers(learner.state.params)["actor"]) == (2, 2 + 6)


@pytest.mark.usefixtures("in_place")
@pytest.mark.parametrize(("reward", "message"), [(np.inf, "loss = "), (2e30, "not finite|inf")])
def test_in_place_a_non_finite_update_is_left_out_and_raises(reward, message):
    with make(climb, optax.sgd(1e9)) as learner:
        with pytest.raises(flowrl.NonFiniteError, match=message):
            learner.train(paying([[1e-9, reward]], blocks=2))
        assert (learner.weights().params["actor"], learner.updates) == (pytest.approx(1), 1)


def test_a_transferred_batch_is_trained_on_from_its_copies_until_it_is_changed(in_place):
    (batch,) = flowrl.TransferToDevice(num_devices=1)([paying([[3.0]])])
    assert isinstance(batch.reward, np.ndarray)
    assert type(pickle.loads(pickle.dumps(batch))) is flowrl.Batch
    batch._copies["reward"] = jnp.float32([[7]])
    with make() as learner:
        assert learner.train(batch)[0]["reward"] == 7
        assert learner.train(batch.replace(reward=batch.reward + 1))[0]["reward"] == 4


def test_bfloat16_rounds_the_wide_layers_and_keeps_float32_weights():
    spaces = flowrl.Spaces(Box(0, 255, (36, 36, 1), np.uint8), Discrete(2))
    rng = np.random.default_rng(0)
    obs = rng.integers(256, size=(2, 4, 36, 36, 1), dtype=np.uint8)
    batch = flowrl.Batch(obs=obs, reward=np.ones((1, 4), np.float32), action=np.zeros((1, 4), int))
    policy = flowrl.Policy(spaces, functools.partial(flowrl.QNetwork, hidden_sizes=()))

    def loss(model, batch, context):
        q = flowrl.unroll(model, batch).q[..., 0]
        return (q - 5) ** 2, {}, {"q": q}

    def trained(bfloat16):
        with flowrl.Learner(policy, loss, optax.sgd(1e-3), bfloat16=bfloat16, num_devices=1) as learner:
            metrics, outputs = learner.train(batch)
            assert {array.dtype for array in (*learner.weights().params.values(), outputs["q"])} == {np.dtype("f4")}
            return metrics["gradient_norm"], outputs["q"]

    (norm, q), (exact_norm, exact_q) = trained(True), trained(False)
    assert not same(q, exact_q)
    assert_allclose(q, exact_q, atol=0.03)
    assert norm == pytest.approx(exact_norm, rel=0.03)


def test_bfloat16_is_refused_where_it_would_change_nothing():
    policy = flowrl.Policy(flowrl.Spaces(Box(0, 1, (4,)), Discrete(2)), flowrl.QNetwork)
    with pytest.raises(flowrl.ConfigError, match="bfloat16 would have no effect"):
        flowrl.Learner(policy, flowrl.DQNLoss(), optax.sgd(1.0), bfloat16=True).check()
