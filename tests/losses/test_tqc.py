"""TQC's targets and losses, worked out by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrl import ConfigError, SACActorLoss, TQCCriticLoss, quantile_loss
from tests.losses.test_losses import evaluate
from tests.losses.test_off_policy import KEY, Unlikely, actor_critic, transitions

ONLINE = [[0.0, 1.5, 2.5], [1.0, 2.0, 5.0]]


def critics(quantiles):
    return actor_critic(Unlikely(jnp.zeros(1)), lambda action: jnp.array(quantiles).reshape(1, -1))


def run(loss, batch, temperature=0.0):
    target = critics([[1.0, 2, 3], [2, 4, 100]])
    return evaluate(loss, critics(ONLINE), batch, key=KEY, target_model=target, variables={"temperature": temperature})


def loss_against(atoms):
    return quantile_loss(jnp.array(ONLINE), jnp.array([atoms])).mean(axis=-1).sum()


def test_the_highest_of_the_pooled_atoms_are_dropped():
    per_row, _, outputs = run(TQCCriticLoss(gamma=1.0, quantiles=3, dropped_quantiles=1), transitions(action=[[0.0]]))
    assert_allclose(per_row, loss_against([1.0, 2, 2, 3]), rtol=1e-6)
    assert_allclose(outputs["td_error"] + np.mean(ONLINE), 2)  # Dropping each critic's own highest would give 2.25.


def test_each_atom_gets_the_entropy_and_the_discount_unless_the_row_terminated():
    batch = transitions(2, action=[[0.0]] * 2, terminated=[False, True], importance_weight=[1.0, 0.5])
    loss = TQCCriticLoss(gamma=0.5, quantiles=3, dropped_quantiles=1)
    per_row, _, _ = run(loss, batch.replace(reward=np.ones((1, 2))), temperature=0.2)
    assert_allclose(per_row[0], [loss_against([1.6, 2.1, 2.1, 2.6]), loss_against([1.0]) / 2], rtol=1e-6)


def test_the_actor_maximizes_the_mean_of_all_atoms():
    loss = SACActorLoss(temperature=0.2, mean_of_critics=True)
    assert_allclose(evaluate(loss, critics(ONLINE), transitions(), key=KEY)[0], -2 - 0.2, rtol=1e-6)


def test_quantiles_that_do_not_fit_the_network_are_refused():
    with pytest.raises(ConfigError, match=r"\[N, critics \* 4\], not \[N, 6\]"):
        run(TQCCriticLoss(quantiles=4), transitions(action=[[0.0]]))
