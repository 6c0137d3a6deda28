"""Quantile regression, worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrl import Batch, ConfigError, DQNLoss, Outputs, quantile_loss
from tests.losses.test_losses import evaluate
from tests.losses.test_off_policy import transitions
from tests.plans.toys import Readout


def quantile_network(quantiles):
    """Each action's quantiles are these, plus the observation."""

    def outputs(obs):
        own = jnp.array(quantiles) + obs[..., None]
        return Outputs(q=own.mean(axis=-1), quantiles=own)

    return Readout(outputs)


def test_a_low_quantile_pays_more_for_being_above_its_target():
    assert_allclose(quantile_loss(jnp.zeros((2, 2)), jnp.array([[2.0], [-2.0]]))[:, 0], [0.375, 1.125])


def test_each_quantile_is_pulled_up_in_proportion_to_its_tau_and_the_targets_not_at_all():
    pulls, on_targets = jax.grad(lambda *both: quantile_loss(*both).sum(), (0, 1))(jnp.zeros(2), jnp.full(2, 2.0))
    assert_allclose(pulls, [-0.25, -0.75])
    assert not on_targets.any()


def test_targets_with_an_axis_missing_are_not_broadcast():
    with pytest.raises(ValueError, match="same number of axes"):
        quantile_loss(jnp.zeros((4, 4)), jnp.zeros(4))


@pytest.mark.parametrize(("double", "samples"), [(True, [0.0, 1.8]), (False, [0.9, 2.7])])
def test_the_target_has_the_quantiles_of_the_best_allowed_action(double, samples):
    online, target = quantile_network([[100, 100], [5, 5], [0.0, 0]]), quantile_network([[100, 100], [0.0, 2], [1, 3]])
    masks = np.array([[[1, 1, 1]] * 2, [[0, 1, 1], [0, 0, 0]]], bool)
    batch = transitions(2, action=[2, 2], importance_weight=[0.5, 1.0]).replace(action_mask=masks)
    per_row, _, outputs = evaluate(DQNLoss(gamma=0.9, double=double), online, batch, target_model=target)
    assert_allclose(per_row[0], [0.5 * quantile_loss(jnp.zeros(2), jnp.array(samples)).mean(), 0], rtol=1e-6)
    assert_allclose(outputs["td_error"][0], [np.mean(samples), 0], rtol=1e-6)


def test_an_n_step_row_bootstraps_from_the_quantiles_of_its_own_successor():
    model = quantile_network([[0.0, 0.0]])
    batch = Batch(
        obs=np.array([[[0.0]], [[99.0]], [[4.0]]]),
        action=[[0], [0]],
        reward=[[1.0], [0.0]],
        steps=[[2], [1]],
        discount=[[0.25], [0.5]],
    )
    per_row, _, outputs = evaluate(DQNLoss(), model, batch, target_model=model)
    assert_allclose([per_row[0, 0], outputs["td_error"][0, 0]], [(0.375 + 1.125) / 2, 2])


def test_quantiles_with_their_axes_swapped_are_refused():
    model = Readout(lambda obs: Outputs(q=jnp.zeros(2) + obs, quantiles=jnp.zeros((len(obs), 8, 2))))
    with pytest.raises(ConfigError, match=r"\[N, actions, quantiles\], not \[N, 8, 2\]"):
        evaluate(DQNLoss(), model, transitions(action=[0]), target_model=model)
