"""A user's own recurrent network, loss and distribution in the built-in plans."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl import Outputs, Take
from tests.plans.toys import LinearActorCritic, counters, make_plan

LOSSES = {"ppo": flowrl.PPOLoss, "appo": flowrl.APPOLoss, "dqn": flowrl.DQNLoss, "apex": flowrl.DQNLoss}


class CountsFromSeven(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.slopes = nnx.Param(jnp.array([0.0, 0.1]))

    def initial_state(self):
        return {"count": jnp.array(7.0)}

    def __call__(self, inputs):
        count = inputs.state["count"]
        head = count[:, None] * self.slopes[...]
        return Outputs(flowrl.Categorical(head), value=head[:, 1], q=head, state={"count": count + 1}, extra=count)


@pytest.mark.parametrize(("name", "mode"), list(zip(LOSSES, ["plain", "SameStep"] * 2, strict=True)))
def test_the_learner_replays_a_recurrent_networks_state_as_the_worker_had_it(name, mode):
    def loss(model, batch, context):
        per_row, metrics, outputs = LOSSES[name]()(model, batch, context)
        counts = flowrl.unroll(model, batch, slice(None)).extra
        return per_row, metrics, {**outputs, "count": counts[:-1], "next_count": counts[1:]}

    plan = make_plan(name, env=counters(mode)[0], network=CountsFromSeven, loss=loss, n_step=1, minibatches=2)
    for result in plan | Take(8):
        batch = result.batch
        count = 7 + batch.obs[:-1, :, 0][batch.valid]
        seen = [batch.state["count"], result.outputs["count"], result.outputs["next_count"] - 1]
        assert_array_equal([values[batch.valid] for values in seen], [count] * 3)
    assert not np.allclose(plan.resources["learner"].weights().params["slopes"], [0, 0.1], atol=1e-5)


@pytest.mark.parametrize("name", ["dqn", "apex"])
def test_a_recurrent_network_is_refused_where_replay_would_skip_its_observations(name):
    with pytest.raises(flowrl.WiringError, match=r"NStepReturns: .*n_step"):
        make_plan(name, env=counters()[0], network=CountsFromSeven, n_step=3).check()


class Laplace(flowrl.Distribution):
    def __init__(self, centre):
        self.centre = centre

    def sample(self, key):
        return self.centre + jax.random.laplace(key, self.centre.shape)

    def mode(self):
        return self.centre

    def log_prob(self, action):
        return (-jnp.abs(action - self.centre) - np.log(2)).sum(axis=-1)

    def entropy(self):
        return jnp.full(self.centre.shape[:-1], 1 + np.log(2))

    def kl(self, other):
        gap = jnp.abs(self.centre - other.centre)
        return (gap + jnp.exp(-gap) - 1).sum(axis=-1)


class Aims(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.centre = nnx.Param(jnp.zeros(1))

    def __call__(self, inputs):
        return Outputs(Laplace(self.centre[...] + 0 * inputs.obs), value=jnp.zeros(len(inputs.obs)))


class Target(gym.Env):
    """Pays for actions near 450, which a policy reaches with 0.5."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(300, 500, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        return np.zeros(1, np.float32), -min(abs(float(action[0]) - 450), 50), False, False, {}


@pytest.mark.parametrize("name", ["ppo", "appo"])
def test_a_distribution_of_the_users_own_learns_a_bounded_action(name):
    optimizer = optax.adam(optax.linear_schedule(0.03, 0, 100))
    plan = make_plan(name, env=Target, network=Aims, optimizer=optimizer, gamma=0.0, envs_per_worker=16)
    first, *_ = plan | Take(100)
    assert np.abs(first.batch.action).max() > 1
    assert_allclose(first.batch.log_prob, -np.abs(first.batch.action[..., 0]) - np.log(2), rtol=1e-5)
    assert_allclose(plan.resources["learner"].weights().params["centre"], 0.5, atol=0.1)


def test_sacs_fixed_temperature_reaches_a_critics_loss_of_your_own():
    def first_errors(loss):
        env, _ = counters(plan="sac")
        plan = make_plan("sac", env=env, network=LinearActorCritic, loss=loss, temperature=0.25, temperature_rate=0.0)
        (result,) = plan | Take(1)
        return result.outputs["td_error"]

    assert_array_equal(first_errors(flowrl.SACCriticLoss()), first_errors(None))
