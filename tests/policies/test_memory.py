"""The learner carries a recurrent state exactly as the worker did."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl import Batch, Outputs, Take
from tests.plans.test_own_parts import CountsFromSeven
from tests.plans.toys import counters, make_plan


class Sums(nnx.Module):
    def initial_state(self):
        return jnp.zeros(())

    def __call__(self, inputs):
        return Outputs(value=inputs.state + inputs.obs[:, 0], state=inputs.state + inputs.obs[:, 0])


def test_padding_holds_the_state_and_a_burn_in_passes_it_on_without_a_gradient():
    # Padding, a burn-in row, a valid row, padding, a valid row.
    flags = {"stepped": np.array([[0, 1, 1, 0, 1]], bool).T, "valid": np.array([[0, 0, 1, 0, 1]], bool).T}
    batch = Batch(obs=np.zeros((6, 1, 1)), reward=np.zeros((5, 1)), state=np.array([[0, 7.0, 0, 0, 0]]).T, **flags)

    def last_value(obs):
        return flowrl.unroll(Sums(), Batch.unchecked({**jax.tree.map(jnp.asarray, batch.fields), "obs": obs})).value[
            4, 0
        ]

    value, gradient = jax.value_and_grad(last_value)(10.0 ** jnp.arange(6)[:, None, None])
    assert value == 7 + 10 + 100 + 10_000
    assert gradient.ravel().tolist() == [0, 0, 1, 0, 1, 0]


@pytest.mark.parametrize("mode", ["plain", "SameStep"])
def test_replayed_sequences_count_from_seven_in_each_episode_and_a_burn_in_adds_no_loss(mode):
    def loss(model, batch, context):
        counts = flowrl.unroll(model, batch, slice(None)).extra
        later = jnp.take_along_axis(counts, jnp.arange(batch.length)[:, None] + batch.steps, axis=0, mode="clip")
        per_row = jnp.where(batch.valid, 1.0, 1000.0)
        return per_row, {}, {"td_error": per_row, "count": counts[:-1], "later": later}

    env, _ = counters(mode, lengths=(5, 13))
    for result in make_plan("r2d2", env=env, network=CountsFromSeven, loss=loss, burn_in=3) | Take(20):
        batch = result.batch
        assert (batch.length, batch.valid[:3].any(), result.metrics["loss"]) == (3 + 8 + 2, False, 1)
        count = 7 + batch.obs[:-1, :, 0]
        assert_array_equal(result.outputs["count"][batch.stepped], count[batch.stepped])
        assert_array_equal(result.outputs["later"][batch.valid], (count + batch.steps)[batch.valid])


@pytest.mark.parametrize(
    ("name", "memory", "mode"), [("ppo", "lstm", "plain"), ("appo", "gru", "SameStep"), ("impala", "lstm", "Disabled")]
)
def test_at_unchanged_weights_the_learner_gives_the_workers_probabilities(name, memory, mode):
    def network(*made):
        module = flowrl.ActorCritic(*made, hidden_sizes=(), memory=memory, memory_size=4)
        module.actor.layers[0].kernel[...] *= 100  # So that the state matters to the action.
        return module

    def loss(model, batch, context):
        log_prob = flowrl.unroll(model, batch).distribution.log_prob(batch.action)
        return 0 * log_prob, {}, {"log_prob": log_prob}

    plan = make_plan(name, env=counters(mode, lengths=(5, 13))[0], network=network, loss=loss, minibatches=2)
    for result in plan | Take(5):
        valid = result.batch.valid
        assert_allclose(result.outputs["log_prob"][valid], result.batch.log_prob[valid], atol=1e-5)
        assert np.abs(result.batch.state["hidden"]).max() > 0.1


def test_recurrent_sac_replays_both_memories_as_the_worker_had_them():
    def loss(model, batch, context):
        per_row, metrics, outputs = flowrl.SACCriticLoss()(model, batch, context)
        return per_row, metrics, {**outputs, "features": flowrl.unroll(model, batch).features}

    network = functools.partial(flowrl.QActorCritic, hidden_sizes=(), memory="gru", memory_size=3)
    env, _ = counters(lengths=(13,), plan="sac")
    plan = make_plan("sac", env=env, network=network, loss=loss, burn_in=2, learning_rate=0.0)
    results = list(plan | Take(10))
    steps, features = (
        np.concatenate([part(result)[result.batch.valid] for result in results])
        for part in (lambda result: result.batch.obs[:-1, :, 0], lambda result: result.outputs["features"])
    )
    # Every episode is the same, so the memory depends on the step alone, wherever its sequence began.
    torso, state = plan.resources["learner"].module().critic["torso"], {"hidden": jnp.zeros((1, 3))}
    for step in range(13):
        expected, state = torso(jnp.array([[step, 13.0]]), state)
        assert_allclose(features[steps == step] - expected, 0, atol=1e-5)
    assert len(set(steps)) == 13
