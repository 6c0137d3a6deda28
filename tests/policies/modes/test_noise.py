"""Noisy layers draw for each env and step while exploring, for each pass of a loss, and never for greedy actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from tests.plans.toys import Counter, counters, make_plan
from tests.policies.modes import nets
from tests.policies.modes.nets import Noisy, learner_of, rows


def test_the_layer_s_noise_is_factorized_and_has_the_size_of_its_sigmas():
    def weights(key):
        layer = flowrl.NoisyLinear(4, 3, sigma=1.0, rngs=nnx.Rngs(0, noise=key))
        outputs = layer(jnp.eye(5, 4))
        return outputs[:4] - outputs[4] - layer.kernel[...]

    noise = np.asarray(jax.jit(jax.vmap(weights))(jax.random.split(jax.random.key(0), 4000)))
    assert np.linalg.matrix_rank(noise[0], tol=1e-5) == 1
    assert_allclose([noise.mean(), noise.std()], [0, 0.5 * (2 / np.pi) ** 0.5], atol=0.01)


def test_the_online_and_the_target_network_draw_apart_and_anew_in_each_update():
    def loss(model, batch, context):
        now, later = flowrl.unroll(model, batch, training=True), flowrl.unroll(model, batch, slice(1, None))
        target = flowrl.unroll(context.target, batch, slice(1, None))
        return 0 * now.value, {}, {"extra": jnp.stack([now.extra, later.extra, target.extra], axis=2)}

    batch = rows([0]).replace(noise_key=np.ones((1, 1, 2), np.uint32))  # As in the replay of a noisy actor.
    with learner_of(Noisy, loss) as learner:
        learner.keep_target(every_updates=1, tau=1.0)
        seen = np.concatenate([learner.train(batch)[1]["extra"][0, 0] for _ in range(2)])
    assert len(np.unique(seen, axis=0)) == 6


def test_each_worker_env_and_step_draws_anew_and_an_on_policy_loss_repeats_the_draws():
    plan = make_plan("ppo", env=counters()[0], network=Noisy, num_workers=2, learning_rate=0.1)
    seen = []
    plan = plan.insert_after("ConcatBatches", flowrl.Map(lambda batch: seen.append(batch) or batch))
    for result in plan | flowrl.Take(2):
        assert (result.metrics["kl"], result.metrics["clip_fraction"]) == pytest.approx((0, 0), abs=1e-7)
    log_probs = np.concatenate([batch.log_prob[batch.valid] for batch in seen])
    assert len(set(log_probs)) == len(log_probs) > 40


class PaysForOne(Counter):
    def step(self, action):
        self.action = action
        return super().step(action)

    def reward(self):
        return float(self.action)


@pytest.mark.slow
def test_noise_explores_but_evaluation_and_greedy_exports_use_none(tmp_path):
    settings = {"epsilon_start": 0.0, "epsilon_end": 0.0, "learning_rate": 0.0, "eval_every_updates": 2}
    plan = make_plan("dqn", env=counters(kind=PaysForOne, lengths=(4,))[0], network=Noisy, **settings)
    report = flowrl.train(plan, stop_updates=6, run_dir=tmp_path, progress=False).report
    assert report["eval_return_mean"] == 0
    assert 1 < report["episode_return_mean"] < 3
    policy, obs = flowrl.load_policy(tmp_path, seed=0), np.zeros((200, 2), np.float32)
    assert_array_equal(policy.act(obs), 0)
    assert 0.35 < policy.act(obs, sample=True).mean() < 0.65


def test_a_layer_that_cannot_turn_its_noise_off_is_named_in_a_warning(caplog):
    class Always(nnx.Module):
        def __init__(self, observation_space, action_space, rngs):
            self.size, self.rngs = nnx.Param(jnp.ones(())), rngs

        def __call__(self, inputs):
            return nets.as_outputs(self.size[...] * jax.random.normal(self.rngs(), inputs.obs.shape))

    with learner_of(Always):
        assert "draws random numbers even for greedy actions" in caplog.text


@pytest.mark.parametrize("seed", range(10, 18))
def test_an_untrained_noisy_q_network_takes_each_action_about_as_often(seed):
    network = flowrl.QNetwork(Box(-1, 1, (4,)), Discrete(2), nnx.Rngs(seed), noisy=True)
    inputs = flowrl.Inputs(obs=np.full((1, 4), 0.05, np.float32))
    draw = nnx.scan(lambda net, _: (net, net(inputs).q.argmax()), in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    assert 0.43 < draw(network, np.arange(1000))[1].mean() < 0.57
