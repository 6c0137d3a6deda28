"""CrossQ's critics see the current and the next rows as one batch."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from gymnasium.spaces import Box
from numpy.testing import assert_allclose

import flowrl
from tests.losses.test_losses import evaluate
from tests.losses.test_off_policy import KEY, Unlikely, actor_critic, transitions


class Normalized(nnx.Module):
    """The actor always takes 1. The critic's value is the sum of its observation and action, each normalized."""

    def __init__(self, observation_space, action_space, rngs):
        self.critic = nnx.Dict({name: nnx.BatchNorm(1, momentum=0, epsilon=0, rngs=rngs) for name in ("obs", "action")})

    def __call__(self, inputs):
        return flowrl.Outputs(distribution=Unlikely(jnp.ones_like(inputs.obs)), features=self.critic["obs"](inputs.obs))

    def action_values(self, features, action):
        return features + self.critic["action"](action)


def test_the_current_and_the_next_rows_share_their_statistics_and_filler_does_not():
    batch = flowrl.Batch(
        obs=np.float32([[0, 0, 1000], [10, 10, 1000]])[..., None],
        action=np.float32([[[-1], [-1], [0.5]]]),
        reward=np.zeros((1, 3), np.float32),
        valid=np.array([[True, True, False]]),
    )
    policy = flowrl.Policy(flowrl.Spaces(Box(0, 1000, (1,)), Box(-1, 1, (1,))), Normalized)
    with flowrl.Learner(policy, flowrl.CrossQCriticLoss(gamma=0.5, temperature=0.0), optax.sgd(0.0)) as learner:
        metrics, outputs = learner.train(batch)
        layers = learner.module().critic
    assert_allclose([metrics["q"], *outputs["td_error"][0]], [-2, 3, 3, 0], atol=1e-5)  # The next value is 2.
    statistics = [[layers[name].mean[0], layers[name].var[0]] for name in ("obs", "action")]
    assert_allclose(statistics, [[5, 25], [0, 1]], atol=1e-5)


def test_it_bootstraps_from_the_lower_of_its_own_critics_and_the_entropy():
    model = actor_critic(Unlikely(jnp.zeros(1)), lambda action: jnp.array([[3.0, 5.0]]))
    batch = transitions(2, action=[[0.0]] * 2, terminated=[False, True])
    _, _, outputs = evaluate(flowrl.CrossQCriticLoss(gamma=0.9), model, batch, key=KEY, variables={"temperature": 0.2})
    assert_allclose(outputs["td_error"][0] + 3, [2.88, 0], atol=1e-6)
