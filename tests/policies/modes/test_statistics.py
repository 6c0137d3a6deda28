"""Running statistics move only in the learner, from valid rows, and travel with the weights."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from tests.plans.toys import make_plan
from tests.policies.modes import nets
from tests.policies.modes.nets import WITH_FILLER, Normalized, learner_of, rows, showing, statistics

NETWORKS = (Normalized, nets.LinenNormalized, nets.Renormalized)


@pytest.mark.parametrize("network", NETWORKS)
def test_they_are_those_of_the_valid_rows_and_a_batch_of_filler_leaves_them(network):
    with learner_of(network) as learner:
        _, outputs = learner.train(WITH_FILLER)
        learner.train(rows([1000] * 6, valid=[0] * 6))
        assert_allclose(statistics(learner.weights().params), [5, 25], rtol=1e-6)
        assert_allclose(outputs["extra"][WITH_FILLER.valid], [[-1], [1]], rtol=1e-6)
        assert_allclose(learner.module()(flowrl.Inputs(jnp.float32([[15], [20]]))).value, [2, 3], rtol=1e-6)


@pytest.mark.parametrize(("training", "wanted"), [(None, [5, 25]), (False, [0, 1])])
def test_outside_training_a_loss_gets_the_outputs_that_workers_had(training, wanted, caplog):
    with learner_of(Normalized, showing(training)) as learner:
        _, outputs = learner.train(WITH_FILLER)
        assert_allclose(outputs["extra"][WITH_FILLER.valid], [[0], [10]])
        learner.train(WITH_FILLER)
        assert_allclose(statistics(learner.weights().params), wanted)
    assert caplog.text.count("no loss moves the network's running statistics") == (training is False)


@pytest.mark.parametrize(("tau", "wanted"), [(1.0, [5, 25]), (0.5, [2.5, 13])])
def test_a_target_has_its_own_which_are_copied_or_averaged_and_saved(tau, wanted):
    def loss(model, batch, context):
        per_row, _, _ = showing()(model, batch, context)
        return per_row, {}, {"target": flowrl.unroll(context.target, batch).value}

    with learner_of(Normalized, loss) as learner, learner_of(Normalized, loss) as restored:
        learner.keep_target(every_updates=2, tau=tau)
        learner.train(WITH_FILLER)
        assert statistics(learner.state.target) == [0, 1]
        _, outputs = learner.train(WITH_FILLER)
        assert_allclose(outputs["target"][WITH_FILLER.valid], [0, 10])
        restored.set_state(learner.get_state())
        assert_allclose(statistics(restored.state.target), wanted)


def test_they_come_with_gradients_that_were_computed_elsewhere_and_averaged():
    with learner_of(nets.Renormalized) as learner:
        parts = [learner.gradients(learner.weights(), batch) for batch in (WITH_FILLER, rows([1, 3] * 3))]
        assert statistics(learner.weights().params) == [0, 1]
        (mean,) = flowrl.AverageGradients(2)(parts)
        learner.apply(mean)
        assert_allclose(statistics(learner.weights().params), [(2 * 5 + 6 * 2) / 8, (2 * 25 + 6 * 1) / 8])
        assert (updates := learner.weights().params["norm/updates"]) == 1
        assert updates.dtype == np.int32


class TwoParts(nnx.Module):
    def __init__(self, *arguments):
        self.actor, self.critic = Normalized(*arguments), Normalized(*arguments)

    def __call__(self, inputs):
        return nets.as_outputs(self.actor.norm(inputs.obs) + self.critic.norm(inputs.obs))


def test_a_step_moves_only_those_of_its_own_part_and_only_when_it_is_due():
    steps = {
        part: flowrl.LearningStep(showing(), optax.sgd(0.1), params=(part,), every_updates=every)
        for part, every in (("critic", 1), ("actor", 2))
    }
    with flowrl.Learner(flowrl.Policy(nets.SPACES, TwoParts), steps=steps, num_devices=1) as learner:
        for actor in (0, 5):
            learner.train(WITH_FILLER)
            assert [learner.weights().params[f"{part}/norm/mean"][0] for part in steps] == [5, actor]


class Summing(Normalized):
    """Normalizes the sum of an episode's observations so far."""

    def initial_state(self):
        return jnp.zeros(1)

    def __call__(self, inputs):
        total = inputs.state + inputs.obs
        return nets.as_outputs(self.norm(total))._replace(state=total)


def test_a_recurrent_network_takes_them_over_all_valid_steps_at_once():
    obs, valid = np.float32([0, 10, 1000, 1000])[:, None, None], np.array([[True], [True], [False]])
    batch = flowrl.Batch(obs=obs, reward=np.zeros((3, 1), np.float32), valid=valid, state=np.zeros((1, 1, 1), "f"))
    with learner_of(Summing) as learner:
        _, outputs = learner.train(batch)
        assert_allclose(statistics(learner.weights().params), [5, 25])
    assert_allclose(outputs["extra"][valid], [[-1], [1]])


class ZeroAndTen(gym.Env):
    """Observes 0 and 10, and pays for action 0 and then 1. Its final observation is far from both."""

    observation_space, action_space = nets.SPACES.observation_space, nets.SPACES.action_space

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        return (
            np.float32([10 if self.steps == 1 else 1000]),
            float(action == self.steps - 1),
            self.steps == 2,
            False,
            {},
        )


@pytest.mark.slow
@pytest.mark.parametrize("network", [Normalized, nets.LinenNormalized])
def test_acting_evaluation_and_export_use_them_and_do_not_move_them(network, tmp_path):
    settings = {"env": ZeroAndTen, "fragment_length": 6, "learning_rate": 0.0, "eval_every_updates": 1}
    plan = make_plan("ppo", network=network, **settings)
    report = flowrl.train(plan, stop_updates=2, run_dir=tmp_path, progress=False).report
    assert report["eval_return_mean"] == 2
    assert_allclose(statistics(plan.resources["learner"].weights().params), [5, 25], rtol=1e-6)
    policy = flowrl.load_policy(tmp_path)
    for beside in (-1000, 1000, -1000):
        assert_array_equal(policy.act(np.float32([[4], [6], [beside]]))[:2], [0, 1])


def test_a_linen_layer_that_always_takes_the_batch_s_is_refused():
    class Always(Normalized):
        def __init__(self, observation_space, action_space, rngs):
            layer = linen.BatchNorm(use_running_average=False)
            self.norm = nnx.bridge.ToNNX(layer, rngs=rngs).lazy_init(jnp.zeros((1, 1)))

    with pytest.raises(flowrl.ConfigError, match="give it use_running_average=not inputs"):
        flowrl.Policy(nets.SPACES, Always).check_acting()


@pytest.mark.parametrize(("warmup_updates", "wanted"), [(1, [-1, 1]), (0, [2, 8])])
def test_after_its_warm_up_renormalization_corrects_towards_them_within_limits(warmup_updates, wanted):
    layer = flowrl.BatchRenorm(1, momentum=0.5, epsilon=1e-12, warmup_updates=warmup_updates)
    # Unlimited, the ratio would be 5 and the shift 15.
    assert_allclose(layer(jnp.float32([[10], [20]]))[:, 0], wanted, rtol=1e-6)
    assert_allclose([layer.mean[0], layer.var[0]], [7.5, 13])


def test_no_gradient_passes_through_the_corrections_of_renormalization():
    def total(x):
        return flowrl.BatchRenorm(1, warmup_updates=0)(x).sum()

    assert_allclose(jax.jit(jax.grad(total))(jnp.float32([[0], [2]])), 0, atol=1e-6)
