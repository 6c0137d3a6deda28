"""A learner on a GPU: the same updates as on a CPU, in place, on batches that were copied ahead."""

import contextlib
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
from flowrl.policies.inference.runner import PolicyRunner
from flowrl.policies.weights import Weights
from tests.learning.on_devices import run
from tests.learning.test_learner import SPACES, TwoNumbers, climb, make, numbers, paying
from tests.plans.toys import same


@pytest.fixture
def full_precision():
    """Turns TF32 off."""
    with jax.default_matmul_precision("highest"):
        yield


def assert_alike(one, other, tolerance):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=tolerance, equal_nan=False), one, other)


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("case", ["blocks", "row_minibatches"])
def test_updates_equal_the_cpus_and_compile_once(case, on_cpu, pytestconfig):
    with on_cpu():
        expected = run(case, 1)["values"]
    result = run(case, 1)
    # A GPU has its own exp and log, and sums in another order.
    assert_alike(result["values"], expected, 1e-5 if pytestconfig.option.gpu else 1e-6)
    assert result["compilations"][1] == 0


def test_pmap_averages_over_the_rows_of_all_gpus(gpus):
    if len(gpus) < 2:
        pytest.skip("pmap needs several GPUs, and there is one")
    policy = flowrl.Policy(SPACES, TwoNumbers)
    with flowrl.Learner(policy, climb, optax.sgd(1.0), epochs=2) as learner:
        old = learner.state
        learner.train(paying([[1, 2, 6, 1000, 3]], valid=[[1, 1, 1, 0, 1]]))
        assert learner.state.params["actor"].devices() == set(gpus)
        assert old.params["actor"].is_deleted()
        assert learner.weights().params["actor"] == pytest.approx(2 * 3)


def test_the_old_state_is_given_up_but_snapshots_and_saved_states_stay(gpus):
    with make(optimizer=optax.sgd(1.0, momentum=0.5)) as learner:
        learner.keep_target(every_updates=1, tau=0.5)
        old = learner.state
        learner.train(paying([[2.0]]))
        assert learner.state.key.device == gpus[0]
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves((old.params["actor"], old.optimizers)))
        weights, saved, module = learner.weights(), learner.get_state(), learner.module()
        learner.train(paying([[np.nan]], valid=[[0]]))
        learner.train(paying([[5.0]]))
        assert (weights.params["actor"], saved["params"]["actor"], module.actor[...]) == (2, 2, 2)
        assert (learner.updates, numbers(learner.state.params)["actor"]) == (2, 2 + 6)


@pytest.mark.parametrize(("reward", "message"), [(np.inf, "loss = "), (2e30, "not finite|inf")])
def test_in_place_a_non_finite_update_is_left_out_and_raises(reward, message):
    with make(climb, optax.sgd(1e9)) as learner:
        with pytest.raises(flowrl.NonFiniteError, match=message):
            learner.train(paying([[1e-9, reward]], blocks=2))
        assert (learner.weights().params["actor"], learner.updates) == (pytest.approx(1), 1)


def test_a_transferred_batch_is_trained_on_from_its_copies_until_it_is_changed(gpus):
    (batch,) = flowrl.TransferToDevice(num_devices=1)([paying([[3.0]])])
    assert isinstance(batch.reward, np.ndarray)
    assert batch._copies["reward"].device == gpus[0]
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


def test_a_thread_copies_batches_ahead_and_each_is_trained_on_once():
    learner = make()
    batches = [paying([[reward]]) for reward in range(1, 21)]
    plan = flowrl.Stream(batches) | flowrl.TransferToDevice(num_devices=1) | flowrl.Prefetch(2)
    results = list(plan | flowrl.TrainOneStep(learner))
    assert [result.metrics["reward"] for result in results] == list(range(1, 21))
    assert learner.weights().params["actor"] == sum(range(21))


def test_the_ratio_to_a_cpu_workers_probabilities_is_near_one_and_is_no_fault(pytestconfig):
    """TF32 keeps 10 bits of each factor. The stand-in has none, so there the worker's weights are rounded to that."""
    rng, rows = np.random.default_rng(0), 256
    wide = functools.partial(flowrl.ActorCritic, hidden_sizes=(256,))
    policy = flowrl.Policy(flowrl.Spaces(Box(-9, 9, (64,)), Discrete(8)), wide)
    obs = rng.normal(size=(2, rows, 64)).astype(np.float32)

    def loss(model, batch, context):
        log_ratio = flowrl.unroll(model, batch).distribution.log_prob(batch.action) - batch.log_prob
        per_row, metrics, _ = flowrl.PPOLoss()(model, batch, context)
        return per_row, metrics, {"log_ratio": log_ratio}

    with flowrl.Learner(policy, loss, optax.sgd(0.0), prepare=flowrl.GAE(), num_devices=1) as learner:
        state = learner.get_state()
        state["params"] = {path: rng.normal(0, 0.1, old.shape).astype("f4") for path, old in state["params"].items()}
        learner.set_state(state)

        def largest_log_ratio(params):
            runner, levels = PolicyRunner(policy, rows, seed=0), np.zeros(rows, np.float32)
            acted, _ = runner.act(runner.load(Weights(0, params, {})), obs[0], levels=levels, greedy=False)
            fields = {name: value[None] for name, value in acted.items()}
            _, outputs = learner.train(flowrl.Batch(obs=obs, reward=np.ones((1, rows), np.float32), **fields))
            return np.abs(outputs["log_ratio"]).max()

        exact = state["params"]
        rounded = {path: array.astype("f2").astype("f4") for path, array in exact.items()}
        assert largest_log_ratio(exact if pytestconfig.option.gpu else rounded) < 0.02
        with jax.default_matmul_precision("highest") if pytestconfig.option.gpu else contextlib.nullcontext():
            assert largest_log_ratio(exact) < 1e-4
