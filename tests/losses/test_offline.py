"""The losses that learn from logged data, worked out by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrl import (
    BCLoss,
    Categorical,
    CQLLoss,
    Deterministic,
    Gaussian,
    IQLLoss,
    MARWILLoss,
    Outputs,
    SquashedGaussian,
    TD3BCActorLoss,
)
from tests.losses.test_losses import chooser, evaluate, one_step
from tests.plans.toys import Readout

LOG_2 = math.log(2)


def rows_of(values, obs):
    return jnp.broadcast_to(jnp.asarray(values, jnp.float32), (len(obs), *np.shape(values)))


@pytest.mark.parametrize(
    ("outputs", "action", "wanted"),
    [
        (lambda obs: Outputs(distribution=Categorical(rows_of([1, 2, 3], obs))), 0, 2.4076),
        (lambda obs: Outputs(q=rows_of([1, 2, 3], obs)), 0, 2.4076),
        (lambda obs: Outputs(distribution=Gaussian(0 * obs, 0 * obs)), [1.0], 1.41894),
        (lambda obs: Outputs(distribution=Deterministic(0 * obs + 0.5)), [-1.0], 2.25),
        # A deviation counts as at least exp(-5), so this is exp(10) / 2 - 5 + 0.9189.
        (lambda obs: Outputs(distribution=SquashedGaussian(0 * obs + 1, 0 * obs - 20)), [0.0], 11009.15),
        # On a bound: atanh(0.999) = 3.8002, so 7.2208 + 0.9189 + log(1 - 0.999 ** 2).
        (lambda obs: Outputs(distribution=SquashedGaussian(0 * obs, 0 * obs)), [-1.0], 1.9246),
    ],
)
def test_cloning_into_each_kind_of_head(outputs, action, wanted):
    assert_allclose(
        evaluate(BCLoss(), Readout(outputs), one_step([[0.0]], [0.0], action=[action]))[0], wanted, rtol=1e-4
    )


def test_marwil_weights_by_the_advantage_in_units_of_its_size_among_the_valid_rows():
    batch = one_step([[0.5, 1]] * 3, [0.0] * 3, return_to_go=[8.0, 0, 1000], valid=[True, True, False])
    per_row, metrics, _ = evaluate(MARWILLoss(beta=5, max_weight=20, value_weight=2), chooser(0), batch)
    assert_allclose(metrics["advantage_weight"][0, :2], [20, math.exp(-1)], rtol=1e-5)  # 7 and -1 have the size 5.
    assert_allclose(per_row[0, :2], [20 * LOG_2 + 49, math.exp(-1) * LOG_2 + 1], rtol=1e-5)


def valuing(value, q):
    """Two equally likely actions, and two critics of which the second is the lower."""
    return Readout(
        lambda obs: Outputs(distribution=Categorical(rows_of([0, 0], obs)), value=value + obs[:, 0], features=obs),
        lambda features, action: rows_of([np.add(q, 1), q], features),
    )


def test_iqls_value_settles_on_the_expectile_and_the_advantages_weight_is_capped():
    batch, loss = one_step([[0.0]] * 2, [0.0] * 2, action=[0, 1]), IQLLoss(expectile=0.9, beta=100, max_weight=20)

    def total(value):
        per_row, metrics, _ = evaluate(loss, valuing(value, [5, 5]), batch, target_model=valuing(0, [0, 10]))
        return per_row.sum(), metrics

    slopes, metrics = jax.vmap(jax.grad(total, has_aux=True))(jnp.array([5.0, 9.0, 9.5]))
    assert_allclose(slopes, [-8, 0, 1], atol=1e-5)
    assert_allclose(metrics["advantage_weight"][0, 0], [0, 20], rtol=1e-5)


def test_iqls_critics_bootstrap_from_the_online_value_unless_the_episode_terminated():
    batch = one_step([[0.0]] * 2, [1.0] * 2, terminated=[False, True]).replace(obs=np.float32([[[0], [0]], [[3], [3]]]))
    outputs = evaluate(IQLLoss(gamma=0.9), valuing(2, [-1, 7]), batch, target_model=valuing(100, [50, 50]))[2]
    assert_allclose(outputs["td_error"][0], [5.5, 1])


@pytest.mark.parametrize(("mask", "penalty"), [(None, 2.4076), ([True, True, False], 1.3133)])
def test_cql_adds_a_penalty_over_the_allowed_actions(mask, penalty):
    model, batch = Readout(lambda obs: Outputs(q=rows_of([1, 2, 3], obs))), one_step([[0.0]], [1.5])
    batch = batch.replace(action_mask=None if mask is None else np.tile(mask, (2, 1, 1)))
    per_row, metrics, _ = evaluate(CQLLoss(conservative_weight=2), model, batch, target_model=model)
    assert_allclose(metrics["penalty"], penalty, rtol=1e-4)
    assert_allclose(per_row, 0.125 + 2 * penalty, rtol=1e-4)


def test_cqls_draws_estimate_the_integral_of_exp_q_over_each_rows_own_actions():
    def network(offset):
        return Readout(
            lambda obs: Outputs(distribution=SquashedGaussian(0 * obs + 0.3, 0 * obs), features=obs),
            lambda slope, action: jnp.concatenate([slope * action + offset, 0 * action + 2 * offset], axis=-1),
        )

    batch = one_step([[0.0], [2.0]], [1.0] * 2, action=[[0.5]] * 2, terminated=[False, True])
    context = {"key": jax.random.key(0), "target_model": network(10)}
    _, metrics, outputs = evaluate(CQLLoss(gamma=0.9, action_samples=500), network(0), batch, **context)
    assert_allclose(metrics["penalty"][0], [2 * LOG_2, math.log(math.sinh(2)) - 1 + LOG_2], atol=0.05)
    assert_allclose(outputs["td_error"][0], [10, 0], atol=1e-6)


def test_td3_bc_scales_the_value_by_its_mean_size_without_a_gradient():
    def total(action):
        model = Readout(
            lambda obs: Outputs(distribution=Deterministic(0 * obs + action), features=obs),
            lambda slope, own: jnp.concatenate([slope * own, 0 * own - 99], axis=-1),
        )
        per_row = evaluate(TD3BCActorLoss(q_weight=2), model, one_step([[-200.0], [600]], [0, 0], action=[[0.0], [1]]))[
            0
        ]
        return per_row.sum(), per_row

    slope, per_row = jax.grad(total, has_aux=True)(0.5)
    assert_allclose(per_row[0], [0.25 + 1, 0.25 - 3], rtol=1e-6)
    assert_allclose(slope, -4, rtol=1e-6)
