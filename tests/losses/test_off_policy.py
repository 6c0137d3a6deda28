"""Targets and losses of SAC, TD3, R2D2 and IMPALA, worked out by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import flowrl
from flowrl import Batch, Categorical, Deterministic, DQNLoss, Outputs, SACActorLoss, SACCriticLoss, TD3CriticLoss
from flowrl.losses.td import squash, unsquash
from tests.losses.test_losses import chooser, evaluate, one_step
from tests.plans.toys import Readout

KEY = jax.random.key(0)


class Unlikely(Deterministic):
    def from_normal(self, noise):
        return self.action, jnp.full(noise.shape[:-1], -1.0)


def actor_critic(distribution, values):
    """`values(action)` is each row's [critics] or [critics, actions]."""
    return Readout(
        lambda obs: Outputs(distribution=jax.tree.map(lambda leaf: leaf + 0 * obs, distribution), features=obs),
        lambda features, action: jnp.broadcast_to(values(action), (len(features), *values(action).shape[1:])),
    )


def transitions(count=1, **fields):
    return one_step([[0.0]] * count, [0.0] * count, **{"terminated": [False] * count, **fields})


def test_sac_bootstraps_from_the_lower_critic_and_the_entropy():
    online = actor_critic(Unlikely(jnp.zeros(1)), lambda action: jnp.array([[1.0, 2.0]]))
    target = actor_critic(Unlikely(jnp.zeros(1)), lambda action: jnp.array([[3.0, 5.0]]))
    batch = transitions(2, action=[[0.0]] * 2, terminated=[False, True])
    context = {"key": KEY, "target_model": target, "variables": {"temperature": 0.2}}
    per_row, _, outputs = evaluate(SACCriticLoss(gamma=0.9), online, batch, **context)
    assert_allclose(outputs["td_error"][0] + 1, [2.88, 0], atol=1e-6)
    assert_allclose(per_row[0], [(1.88**2 + 0.88**2) / 2, (1 + 4) / 2], rtol=1e-6)
    assert_allclose(evaluate(SACActorLoss(), target, batch, **context)[0], -3 - 0.2, rtol=1e-6)


def test_discrete_sac_takes_the_expectation_over_the_allowed_actions():
    model = actor_critic(Categorical(jnp.zeros(3)), lambda _: jnp.array([[[100.0, 1, 5], [100, 2, 3]]]))
    batch = transitions(action=[2]).replace(action_mask=np.tile([False, True, True], (2, 1, 1)))
    context = {"target_model": model, "variables": {"temperature": 0.2}}
    _, _, outputs = evaluate(SACCriticLoss(gamma=0.9), model, batch, **context)
    assert_allclose(outputs["td_error"] + 5, 0.9 * ((1 + 3) / 2 + 0.2 * math.log(2)), rtol=1e-5)
    assert_allclose(evaluate(SACActorLoss(), model, batch, **context)[1]["target_entropy"], math.log(2) / 2)


@pytest.mark.parametrize(("entropy", "change"), [(-1.5, 0.05), (-1, 0), (9, -0.1)])
def test_the_temperature_moves_towards_the_target_entropy(entropy, change):
    adapted = SACActorLoss(temperature_rate=0.1).adapt({"temperature": 2.0}, {"entropy": entropy, "target_entropy": -1})
    assert_allclose(adapted["temperature"], 2 * math.exp(change), rtol=1e-6)


def test_a_fixed_temperature_is_the_one_that_was_set_whatever_a_checkpoint_held():
    assert SACActorLoss(temperature=0.25, temperature_rate=0).adapt({"temperature": 2.0}, {}) == {"temperature": 0.25}


def test_td3s_target_noise_differs_by_row_is_clipped_and_scales_with_the_range():
    model = actor_critic(Deterministic(jnp.zeros(1)), lambda action: jnp.concatenate([action, action + 1], axis=-1))
    batch = transitions(4000, action=[[0.0]] * 4000)
    noise = evaluate(TD3CriticLoss(gamma=1.0), model, batch, key=KEY, target_model=model)[2]["td_error"]
    policy = flowrl.Policy("Pendulum-v1", flowrl.QActorCritic)  # Its actions go from -2 to 2.
    in_env_units = policy.model.decoder.decode(np.asarray(noise).T)
    assert in_env_units.std() == pytest.approx(0.4, abs=0.02)
    assert (in_env_units.min(), in_env_units.max()) == (-1, 1)


@pytest.mark.parametrize("double", [True, False])
def test_a_q_target_leaves_out_masked_actions_and_stays_finite_if_all_are(double):
    model = Readout(lambda obs: Outputs(q=jnp.array([100.0, 1, 2]) + obs))
    masks = np.array([[[1, 1, 1]] * 3, [[0, 1, 1], [0, 0, 0], [0, 0, 0]]], bool)
    batch = transitions(3, action=[1] * 3, terminated=[False, True, False], truncated=[False, False, True])
    loss = DQNLoss(gamma=0.9, double=double)
    _, _, outputs = evaluate(loss, model, batch.replace(action_mask=masks), target_model=model)
    assert_allclose(outputs["td_error"][0] + 1, [1.8, 0, 0], atol=1e-6)


def test_rescaled_values_are_restored_before_they_are_discounted():
    values = np.array([-1e4, -3, -1e-4, 0, 1e-4, 8, 1e4], np.float32)
    assert_allclose(squash(values)[1::4], [-1.003, 2.008], rtol=1e-6)
    assert_allclose(unsquash(squash(values)), values, rtol=1e-5)
    model = Readout(lambda obs: Outputs(q=obs))
    batch = Batch(obs=np.array([[[0.0]], [[2.008]]]), action=[[0]], reward=[[11.0]])
    _, _, outputs = evaluate(DQNLoss(gamma=0.5, rescale_values=True), model, batch, target_model=model)
    assert_allclose(outputs["td_error"], 3.015, rtol=1e-5)  # h(11 + 0.5 * 8)


def test_impala_weights_each_advantage_by_the_ratio_up_to_one():
    batch = one_step([[0.25, 1], [0.75, 1]], [3.0, 3.0], log_prob=[math.log(0.5)] * 2)
    _, metrics, _ = evaluate(flowrl.IMPALALoss(), chooser(0), batch)
    assert_allclose(metrics["policy_loss"][0], [-math.log(0.25) * 0.5 * 2, -math.log(0.75) * 2], rtol=1e-5)
    assert_allclose(metrics["value_loss"][0], [0.5 * 1**2, 0.5 * 2**2], rtol=1e-5)


def test_the_policy_gradient_is_the_advantage_times_the_score():
    batch = one_step([[0.25, 1]], [0.0], advantage=[2.0], value_target=[4.0])
    per_row, _, _ = evaluate(flowrl.PolicyGradientLoss(value_weight=0.5, entropy_weight=0.1), chooser(0), batch)
    assert_allclose(per_row, -2 * math.log(0.25) + 0.5 * 4.5 - 0.1 * 0.562335, rtol=1e-5)
