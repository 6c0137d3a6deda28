"""A loss that is not finite in filler has the gradient of its valid rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose

import flowrl
from flowrl import Batch, NonFiniteError, Policy, Spaces
from flowrl.learning import devices
from flowrl.learning.updates.masked_gradient import masked_gradient
from flowrl.learning.updates.objective import LearningStep, Objective, Snapshot
from tests.learning.test_learner import make, numbers, paying

VALID = np.array([True, False])
INPUTS = np.array([[1.0], [0.0]], np.float32)


def looped(w, x):
    return jax.lax.scan(lambda state, _: (jnp.tanh(state * w[0] / x[:, 0]), None), jnp.ones(len(x)), length=2)[0]


@pytest.mark.parametrize(
    "per_row",
    [
        lambda w, x: w[0] * x[:, 0] / x[:, 0],
        lambda w, x: jnp.log(x @ w) + jnp.linalg.norm(x * w, axis=-1),
        lambda w, x: jnp.exp(jnp.reciprocal(x) @ w),
        lambda w, x: jax.lax.cond(w[0] > 0, lambda: w[0] / x[:, 0], lambda: x[:, 0]),
        lambda w, x: jax.checkpoint(lambda w: jnp.sin(w[0] / x[:, 0]))(w),
        looped,
    ],
)
def test_masked_rows_add_nothing_to_a_gradient(per_row):
    def total(w):
        return jnp.where(VALID, per_row(w, INPUTS), 0).sum(), None

    def all_three(w):
        alone = jax.grad(lambda w: per_row(w, INPUTS[:1]).sum())(w)
        return masked_gradient(total, w)[0], alone, jax.grad(total, has_aux=True)(w)[0]

    masked, alone, plain = jax.jit(all_three)(np.float32([0.5]))
    assert np.isnan(plain).all()
    assert_allclose(masked, alone, rtol=1e-6)


def signed(model, batch, context):
    sign = batch.reward / jnp.abs(batch.reward)
    return -sign * model.actor[...], {"sign": sign}, {}


@pytest.mark.parametrize("in_place", [False, True])
def test_a_learner_trains_on_such_a_loss(in_place, monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: in_place)
    batch = paying([[2, 0]], valid=[[1, 0]])
    with make(signed) as learner:
        assert learner.gradients(learner.weights(), batch).values["main"]["actor"] == -1
        assert [learner.train(batch)[0]["sign"] for _ in range(2)] == [1, 1]
    assert (numbers(learner.weights().params)["actor"], learner.updates) == (2, 2)


def test_a_gradient_that_is_not_finite_in_a_valid_row_still_stops_training():
    def loss(model, batch, context):
        return jnp.sqrt(batch.reward * model.actor[...] ** 2), {}, {}

    with make(loss) as learner, pytest.raises(NonFiniteError, match="gradient_norm = nan"):
        learner.train(paying([[2, 0]], valid=[[1, 0]]))


def test_filler_does_not_reach_back_through_a_recurrent_state():
    def network(*arguments):
        return flowrl.ActorCritic(*arguments, hidden_sizes=(), memory="gru", memory_size=2)

    def loss(model, batch, context):
        return jnp.log(flowrl.unroll(model, batch).value ** 2 * batch.reward), {}, {}

    model = Policy(Spaces(Box(-9, 9, (1,)), Discrete(2)), network).model
    params = {path: np.full(shape.shape, 0.3, np.float32) for path, shape in model.shapes.items()}
    at = Snapshot(params, None, {}, {}, np.zeros(2, np.uint32), 0)
    steps = {"main": LearningStep(loss, optax.sgd(1.0))}

    def gradients(guards_filler, junk):
        batch = Batch(
            obs=np.float32([1, 2, 3, 4])[:, None, None],
            reward=np.float32([[junk], [1], [junk]]),
            stepped=[[1], [1], [0]],
            valid=[[0], [1], [0]],
            state={"hidden": np.ones((1, 1, 2), np.float32)},
        )
        objective = Objective(model, steps, None, {}, guards_filler=guards_filler)
        return jax.jit(lambda fields: objective.evaluate("main", at, Batch.unchecked(fields)).gradients)(batch.fields)

    jax.tree.map(
        lambda a, b: assert_allclose(a, b, rtol=1e-5, equal_nan=False), gradients(True, 0), gradients(False, 1)
    )
