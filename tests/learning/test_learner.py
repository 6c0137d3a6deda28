"""The learner, on losses whose gradients are constants, so that every weight can be worked out by hand."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl import Batch, ConfigError, Learner, LearningStep, NonFiniteError, Policy, Spaces
from flowrl.policies.moments import Moments
from tests.plans.toys import Linear, compilations, same

SPACES = Spaces(Box(-9, 9, (1,)), Discrete(2))


class TwoNumbers(nnx.Module):
    def __init__(self, *spaces_and_rngs):
        self.critic, self.actor = nnx.Param(jnp.zeros(())), nnx.Param(jnp.zeros(()))
        self.constant = nnx.Variable(jnp.ones(()))


def climb(model, batch, context):
    """With SGD at step size 1, each update adds the mean reward to both numbers."""
    return -batch.reward * (model.critic[...] + model.actor[...]) * model.constant[...], {"reward": batch.reward}, {}


def paying(reward, **fields):
    reward = np.array(reward, np.float32)
    return Batch(obs=np.zeros((len(reward) + 1, reward.shape[1], 1), np.float32), reward=reward, **fields)


def make(loss=climb, optimizer=None, *, network=TwoNumbers, policy_options=None, **options):
    policy = Policy(SPACES, network, **(policy_options or {}))
    if "steps" in options:
        return Learner(policy, num_devices=1, **options)
    return Learner(policy, loss, optimizer or optax.sgd(1.0), num_devices=1, **options)


def numbers(params):
    return {name: float(value) for name, value in params.items()}


def test_an_update_averages_over_valid_rows_and_leaves_constants_and_snapshots_alone():
    with make() as learner:
        before = learner.weights()
        metrics, _ = learner.train(paying([[1, 2], [6, 1000]], valid=[[1, 1], [1, 0]]))
    assert numbers(learner.weights().params) == {"actor": 3, "critic": 3, "constant": 1}
    assert (metrics["reward"], metrics["gradient_norm"]) == pytest.approx((3, 3 * 2**0.5))
    assert (before.version, numbers(before.params)["actor"], learner.weights().version) == (0, 0, 1)


def test_steps_run_in_order_on_their_own_parameters_and_a_skipped_one_changes_and_reports_nothing():
    def follow(model, batch, context):
        return -model.actor[...] * model.critic[...] * jnp.ones_like(batch.reward), {"saw": model.critic[...]}, {}

    steps = {
        "critic": LearningStep(climb, optax.sgd(1.0), params=("critic",)),
        "actor": LearningStep(follow, optax.sgd(1.0, momentum=0.5), params=("actor",), every_updates=2),
    }
    with make(steps=steps) as learner:
        history = []
        for _ in range(4):
            metrics, _ = learner.train(paying([[1]]))
            params = numbers(learner.state.params)
            history.append((params["critic"], params["actor"], metrics.get("actor_saw")))
        # The actor moves by 2, and then by 4 plus half of that 2: its momentum stood still in between.
        assert history == [(1, 0, None), (2, 2, 2), (3, 2, None), (4, 7, 4)]
        metrics, _ = learner.train(paying([[1, 1, 1, 1]], blocks=4))
        assert metrics["actor_saw"] == 7  # The mean of 6 and 8.


@pytest.mark.parametrize(("parts", "warnings"), [(("critic",), 1), (("critic", "actor"), 0)])
def test_parameters_that_no_step_trains_are_pointed_out(parts, warnings, caplog):
    with make(steps={"only": LearningStep(climb, optax.sgd(1.0), params=parts)}):
        assert caplog.text.count("no step trains some parameters") == warnings
        assert caplog.text.count("under 'actor', so") == warnings


def test_a_batch_of_filler_changes_nothing_at_all():
    with make(optimizer=optax.adamw(0.1), policy_options={"normalize_obs": True}) as learner:
        learner.keep_target(every_updates=1, tau=0.5)
        learner.train(paying([[1.0]]))
        before, scales = learner.state, learner.weights().scales
        learner.policy.receive({"obs": Moments.of(np.array([[3.0], [5]]))})
        metrics, _ = learner.train(paying([[np.nan]], valid=[[0]]))
        assert same((learner.state, learner.weights().scales), (before, scales))
        assert (learner.updates, metrics) == (1, {})


def test_a_block_of_filler_between_others_is_no_update():
    with make(optimizer=optax.sgd(1.0, momentum=0.5)) as learner:
        learner.train(paying([[4, np.nan, 1]], valid=[[1, 0, 1]], blocks=3))
    assert (learner.updates, numbers(learner.state.params)["actor"]) == (2, 4 + 3)


@pytest.mark.parametrize(
    ("loss", "prepare"), [(flowrl.PPOLoss(), flowrl.GAE()), (flowrl.APPOLoss(), None), (flowrl.DQNLoss(), None)]
)
def test_nan_in_filler_does_not_reach_the_weights(loss, prepare):
    valid = np.array([[1, 1], [0, 1], [0, 0]], bool)
    unread = np.array([[0, 0], [0, 0], [1, 0], [1, 1]], bool)
    trained = []
    with make(loss, network=Linear, prepare=prepare) as learner:
        learner.keep_target(every_updates=1, tau=1)
        start = learner.get_state()
        for junk in (0, np.nan, np.inf):
            learner.set_state(start)
            batch = Batch(
                obs=np.where(unread, junk, np.arange(8.0).reshape(4, 2))[..., None],
                reward=np.where(valid, np.arange(6.0).reshape(3, 2), junk),
                log_prob=np.where(valid, -0.7, junk),
                action=np.ones((3, 2), int),
                valid=valid,
            )
            learner.train(batch)
            trained.append(learner.state.params)
    assert np.any(trained[0]["actor"] != 0)
    assert same(trained[0], trained[1])
    assert same(trained[0], trained[2])


@pytest.mark.parametrize(
    ("every_updates", "tau", "seen"),
    [(3, 1.0, [0, 0, 0, 3, 3, 3, 6, 6]), (1, 0.5, [0, 0.5, 1.25, 2.125, 3.0625, 4.03125, 5.015625, 6.0078125])],
)
def test_the_target_moves_at_the_exact_update_inside_a_block(every_updates, tau, seen):
    def watch(model, batch, context):
        return climb(model, batch, context)[0], {}, {"target": context.target.actor[...] + 0 * batch.reward}

    learner = make(watch)
    stages = flowrl.TrainOneStep(learner) | flowrl.UpdateTargetNetwork(learner, every_updates=every_updates, tau=tau)
    targets = []
    plan = [paying([[1] * 4], blocks=4)] * 2 | stages | flowrl.Tap(lambda r: targets.extend(r.outputs["target"][0]))
    report = flowrl.train(plan, progress=False).report
    assert targets == seen
    assert (report["updates"], report["target_updates"], report["trained_rows"]) == (8, 8 // every_updates, 8)


@pytest.mark.parametrize("shuffle", ["rows", "columns"])
def test_each_epoch_uses_every_row_once_in_a_new_order_and_outputs_come_back_in_row_order(shuffle):
    def mark(model, batch, context):
        outputs = {"reward": batch.reward, "next": batch.obs[1:, :, 0], "update": context.updates + 0 * batch.reward}
        return climb(model, batch, context)[0], {}, outputs

    obs = np.arange(32, dtype=np.float32).reshape(4, 8)
    batch = Batch(obs=obs[..., None], reward=obs[:-1])
    with make(mark, epochs=2, minibatches=4, shuffle=shuffle) as learner:
        first, second = learner.train(batch)[1], learner.train(batch)[1]
    assert numbers(learner.state.params)["actor"] == pytest.approx(16 * 11.5)
    assert_array_equal([first["reward"], first["next"]], [obs[:-1], obs[1:]])
    assert np.bincount(first["update"].astype(int).ravel()).tolist() == [0] * 4 + [6] * 4
    assert (first["update"] == first["update"][0]).all() == (shuffle == "columns")
    assert not np.array_equal(first["update"], second["update"] - 8)


def test_schedules_keys_and_adaptive_weights_advance_with_each_update_without_compiling():
    class Doubling:
        variables = {"weight": 1.0}  # noqa: RUF012

        def adapt(self, variables, metrics):
            return {"weight": 2 * variables["weight"]}

        def __call__(self, model, batch, context):
            seen = {**context.variables, **context.schedules, "key": jax.random.key_data(context.key)[0] % 2**20}
            return climb(model, batch, context)[0], {}, {name: x + 0 * batch.reward for name, x in seen.items()}

    batch = paying([[1, 1]], blocks=2)
    with make(Doubling(), schedules={"clip": optax.linear_schedule(1, 0, 4)}) as learner:
        outputs = [learner.train(batch)[1]]
        with compilations() as compiled:
            outputs.append(learner.train(batch)[1])
    seen = {name: np.concatenate([part[name][0] for part in outputs]).tolist() for name in outputs[0]}
    assert (seen["weight"], seen["clip"], len(set(seen["key"]))) == ([1, 2, 4, 8], [1, 0.75, 0.5, 0.25], 4)
    assert compiled == []


def test_a_loss_sees_normalized_and_clipped_observations_and_rewards_from_the_next_batch_on():
    def show(model, batch, context):
        return climb(model, batch, context)[0], {}, {"obs": batch.obs[:-1, :, 0], "reward": batch.reward}

    batch = Batch(obs=np.array([[[15.0], [1000]]] * 2), reward=[[6.0, -1000]])
    with make(show, policy_options={"normalize_obs": True, "normalize_rewards_gamma": 0.9}) as learner:
        learner.policy.receive({"obs": Moments.of(np.array([[0.0], [10]])), "return": Moments.of(np.array([1.0, 5]))})
        first, second = learner.train(batch)[1], learner.train(batch)[1]
        elsewhere = learner.outputs(learner.weights(), batch)
    assert_allclose([first["obs"][0], first["reward"][0]], [[10, 10], [6, -10]])
    assert_allclose([second["obs"][0], second["reward"][0]], [[2, 10], [3, -10]])
    assert same(elsewhere, second)


@pytest.mark.parametrize(
    ("loss", "optimizer", "message"),
    [
        (lambda m, b, c: (b.reward * m.actor[...] + jnp.where(c.updates, jnp.inf, 0), {}, {}), None, "loss = inf"),
        (lambda m, b, c: (b.reward * jnp.sqrt(m.actor[...]), {}, {}), None, "gradient_norm"),
        (climb, optax.sgd(3e38), "parameters that are not finite"),
    ],
)
def test_a_non_finite_update_anywhere_in_a_block_is_refused_and_the_weights_stay(loss, optimizer, message):
    with make(loss, optimizer) as learner:
        before = learner.state
        with pytest.raises(NonFiniteError, match=message):
            learner.train(paying([[0, 10]], blocks=2))
        assert same(learner.state, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": {"a": LearningStep(climb, optax.sgd(1.0), params=("critik",))}}, "did you mean 'critic'"),
        ({"minibatches": 3}, "minibatches=3 does not divide a batch's 4 columns"),
        ({"loss": flowrl.PPOLoss}, "loss must be a function"),
        ({"optimizer": optax.adam}, "must be an Optax optimizer"),
        ({"loss": lambda m, b, c: (b.reward.mean(), {}, {})}, "one number for each row"),
        ({"loss": lambda m, b, c: (b.reward, {"x": b.reward[0]}, {})}, "the metric 'x'"),
    ],
)
def test_a_mistake_in_the_objective_is_named(options, message):
    with pytest.raises((ConfigError, ValueError), match=message), contextlib.ExitStack() as stack:
        stack.enter_context(make(**options)).train(paying([[1] * 4]))


def test_rows_that_prepare_masks_are_left_out_of_a_sample_without_filler():
    with make(prepare=lambda model, batch, context: {"valid": batch.reward < 50}) as learner:
        assert learner.train(paying([[1, 1, 100, 100]]))[0]["reward"] == 1


def test_the_state_of_a_small_learner_combines_with_other_arrays():
    with make() as learner:
        before = jax.device_put(learner.state.params, jax.devices()[0])
        learner.train(paying([[3]]))
        assert jax.tree.map(jnp.subtract, learner.state.params, before)["actor"] == 3
