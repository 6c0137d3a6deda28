import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrl import GAE, APPOLoss, Batch, Categorical, DQNLoss, LossContext, Outputs, PPOLoss, WiringError
from tests.plans.toys import Readout


def chooser(column):
    """A network whose chance of action 0 is in that column of the observation, and whose value is in the last."""
    return Readout(
        lambda obs: Outputs(
            distribution=Categorical(jnp.log(jnp.stack([obs[:, column], 1 - obs[:, column]], axis=-1))),
            value=obs[:, -1],
        )
    )


def one_step(obs, reward, **fields):
    """Columns of one row each, in which action 0 ended the episode."""
    width = len(reward)
    fields = {"action": [0] * width, "terminated": [True] * width, "reward": reward, **fields}
    return Batch(obs=np.array([obs, obs], np.float32), **{name: np.array([row]) for name, row in fields.items()})


def evaluate(loss, model, batch, **context):
    return jax.jit(lambda fields: loss(model, Batch.unchecked(fields), LossContext(**context)))(batch.fields)


def test_ppo_clips_only_the_moves_that_would_gain():
    obs = [[0.75, 1], [0.75, 1], [0.25, 1], [0.25, 1]]  # Ratios of 1.5, 1.5, 0.5 and 0.5.
    batch = one_step(
        obs, [0.0] * 4, log_prob=[math.log(0.5)] * 4, advantage=[2.0, -2, 2, -2], value_target=[3.0, 1, 1, 0]
    )
    per_row, metrics, _ = evaluate(PPOLoss(clip=0.2, value_weight=0.5, entropy_weight=0.1), chooser(0), batch)
    entropy = 0.562335
    assert_allclose(metrics["policy_loss"][0], [-2.4, 3, -1, 1.6], rtol=1e-5)
    assert_allclose(per_row[0], np.array([-2.4 + 1, 3, -1, 1.6 + 0.25]) - 0.1 * entropy, rtol=1e-5)
    assert_allclose(metrics["kl"][0], [0.094535, 0.094535, 0.193147, 0.193147], rtol=1e-4)


def test_advantages_are_standardized_over_valid_rows_and_value_targets_are_not():
    batch = one_step([[0.5, 1]] * 3, [2.0, 6, 1000], valid=[1, 1, 0])
    added = evaluate(GAE(), chooser(0), batch)
    assert_allclose(added["advantage"][0, :2], [-1, 1], rtol=1e-6)
    assert_allclose(added["value_target"][0, :2], [2, 6])


def test_appo_takes_its_ratio_against_the_target_and_limits_it_by_the_worker():
    # Each row has (current, target, value); the worker's chance was 0.4.
    obs = [[0.55, 0.5, 0], [0.9, 0.5, 0], [0.22, 0.1, 0], [0.1, 0.2, 0]]
    batch = one_step(obs, [1.0, 1, 1, -1], log_prob=[math.log(0.4)] * 4)
    loss = APPOLoss(clip=0.3, max_target_ratio=2, value_weight=0.5, entropy_weight=0, standardize=False)
    per_row, metrics, _ = evaluate(loss, chooser(0), batch, target_model=chooser(1), variables={"kl_weight": 3.0})
    advantages = np.array([1, 1, 0.25, -0.5])  # Weighted by min(1, target / worker).
    policy_loss = -advantages * [1.1, 1.3, 2 * 0.22 / 0.4, 0.7]
    kl = np.array([t * math.log(t / c) + (1 - t) * math.log((1 - t) / (1 - c)) for c, t, _ in obs])
    assert_allclose(metrics["policy_loss"][0], policy_loss, rtol=1e-5)
    assert_allclose(metrics["kl"][0], kl, atol=1e-6)
    assert_allclose(per_row[0], policy_loss + 0.25 * advantages**2 + 3 * kl, atol=1e-5)


@pytest.mark.parametrize(("kl", "weight"), [(0.021, 0.3), (0.019, 0.2), (0.006, 0.2), (0.004, 0.1)])
def test_appos_kl_weight_adapts_outside_a_band_around_its_target(kl, weight):
    loss = APPOLoss(kl_weight=0.2, kl_target=0.01)
    assert loss.adapt(loss.variables, {"kl": kl})["kl_weight"] == pytest.approx(weight)


def test_appos_kl_weight_is_fixed_without_a_target_or_at_zero():
    assert APPOLoss(kl_target=None).variables == APPOLoss(kl_weight=0).variables == {}


ONLINE = Readout(lambda obs: Outputs(q=obs[:, :2]))
TARGET = Readout(lambda obs: Outputs(q=obs[:, 2:]))


@pytest.mark.parametrize(("double", "next_value"), [(True, 5), (False, 9)])
def test_dqn_bootstraps_through_time_limits_from_the_action_that_its_kind_picks(double, next_value):
    obs = np.array([[[0, 2, 0, 0]] * 3, [[4, 3, 5, 9]] * 3], np.float32)
    batch = Batch(
        obs=obs,
        reward=[[1.0, 1, 1.5]],
        action=[[1, 1, 1]],
        truncated=[[0, 1, 1]],
        terminated=[[0, 0, 1]],
        importance_weight=[[1, 0.5, 1]],
    )
    per_row, _, outputs = evaluate(DQNLoss(gamma=0.9, double=double), ONLINE, batch, target_model=TARGET)
    error = 1 + 0.9 * next_value - 2
    assert_allclose(outputs["td_error"][0], [error, error, -0.5], rtol=1e-6)
    assert_allclose(per_row[0], [error - 0.5, (error - 0.5) / 2, 0.125], rtol=1e-6)


def test_dqn_bootstraps_an_n_step_row_from_further_down_its_column():
    obs = np.array([0.0, 10, 20, 40])[:, None, None] * np.array([0, 0, 1, 1])
    batch = Batch(
        obs=obs, reward=np.ones((3, 1)), action=[[0]] * 3, steps=[[3], [1], [1]], discount=[[0.125], [0.5], [0]]
    )
    _, _, outputs = evaluate(DQNLoss(gamma=0.99), ONLINE, batch, target_model=TARGET)
    assert_allclose(outputs["td_error"][:, 0], [6, 11, 1])


def test_dqn_sends_no_gradient_through_its_target():
    batch = Batch(obs=np.ones((2, 1, 2)), reward=[[0.0]], action=[[0]])

    def loss(scale):
        model = Readout(lambda obs: Outputs(q=scale * obs))
        return DQNLoss(gamma=0.5)(model, batch, LossContext(target_model=model))[0].sum()

    assert jax.jit(jax.grad(loss))(1.0) == pytest.approx(0.5)  # Through the target too, it would be 0.25.


def test_a_loss_that_lacks_its_target_network_says_which_stage_to_add():
    with pytest.raises(WiringError, match="UpdateTargetNetwork"):
        DQNLoss()(ONLINE, one_step([[0, 0]], [0.0]), LossContext())
