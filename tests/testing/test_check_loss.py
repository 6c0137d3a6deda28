"""The check for losses finds each kind of fault, and none in the built-in losses."""

import functools
import inspect

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flowrl
import flowrl_plans
from flowrl import ConfigError, unroll
from flowrl.cli import registry
from flowrl.testing import FakeLearner, check_loss
from flowrl.testing.batches import check_batch
from flowrl.testing.losses.made_up import made_up_batch
from tests.datasets.logs import logs_of, needed_by
from tests.envs.multi_agent_fakes import make_store

SPACES = flowrl.Spaces(gym.spaces.Box(-5, 5, (2,)), gym.spaces.Discrete(2))
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Line(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.slope, self.offset = nnx.Param(jnp.ones(2)), nnx.Param(jnp.zeros(()))

    def __call__(self, inputs):
        return flowrl.Outputs(value=inputs.obs @ self.slope[...] + self.offset[...])


POLICY = flowrl.Policy(SPACES, Line)


def learner_of(per_row, metrics=lambda value: {}, **options):
    """`per_row(value, batch, context)` is the loss."""

    def loss(model, batch, context):
        value = unroll(model, batch).value
        return per_row(value, batch, context), metrics(value), {}

    return flowrl.Learner(POLICY, loss, optax.sgd(0.1), **options)


def squared(value, batch, context):
    return (value - batch.reward) ** 2


def zeroed(batch):
    return jnp.where(batch.valid, batch.reward, 0)


FAULTS = [
    pytest.param(lambda v, b, c: squared(v, b, c).mean(), r"one number for each row, \(5, 11\)", id="a mean"),
    pytest.param(lambda v, b, c: v - b.obs[..., 0], r"fails on a batch with T=5.*obs has T \+ 1", id="T + 1 rows"),
    pytest.param(lambda v, b, c: np.square(v), "use jnp in the place of NumPy", id="NumPy"),
    pytest.param(lambda v, b, c: v * b.cost, "no field 'cost'.*edit=", id="a missing field"),
    pytest.param(
        lambda v, b, c: ((v[..., None] - b.reward) ** 2).mean(axis=-1),
        r"test_check_loss.py:\d+, `sub` broadcasts \[1, 11, 1\] and \[1, 1, 11\] to \[1, 11, 11\]",
        id="a last axis of 1",
    ),
    pytest.param(
        lambda v, b, c: jnp.where(b.valid.ravel(), v.reshape(-1, 1), 0).mean(axis=0).reshape(v.shape),
        r"every row with every other: at \S+test_check_loss.py",
        id="flat rows in a where",
    ),
    pytest.param(lambda v, b, c: jax.lax.stop_gradient(v), "no gradient to 'offset', 'slope'", id="stop_gradient"),
    pytest.param(lambda v, b, c: jnp.log(v), "infinity in the loss", id="a NaN loss"),
    pytest.param(
        lambda v, b, c: jnp.where(v > 0, jnp.sqrt(v * (v > 0)), 0) + jnp.sqrt((v * b.reward) ** 2),
        "infinity in the gradient of",
        id="sqrt at 0",
    ),
    pytest.param(lambda v, b, c: v * (b.reward - b.reward.mean()), "the filler rows' 'reward'", id="a baseline"),
    slow(lambda v, b, c: (v - v.mean()) ** 2 + v, "the filler rows' 'obs'", id="a mean of outputs"),
    slow(lambda v, b, c: v * b.reward[::-1].cumsum(axis=0)[::-1], "the filler rows' 'reward'", id="a sum along time"),
    pytest.param(lambda v, b, c: v * (b.reward - zeroed(b).mean()), "the number of filler rows", id="a mean of zeros"),
]


@pytest.mark.parametrize(("per_row", "message"), FAULTS)
def test_it_names_the_fault_and_says_what_to_change(per_row, message):
    with pytest.raises(AssertionError, match=f"(?s)^loss .*{message}") as raised:
        check_loss(learner_of(per_row))
    assert "\nTo fix it, " in str(raised.value)


@pytest.mark.slow
def test_it_checks_metrics_and_prepare_too():
    with pytest.raises(AssertionError, match="the metric 'value' changes with the filler rows' 'obs'"):
        check_loss(learner_of(squared, lambda value: {"value": value.mean()}))
    with pytest.raises(AssertionError, match="the filler rows' 'reward'"):
        check_loss(
            learner_of(squared, prepare=lambda model, batch, context: {"reward": batch.reward / batch.reward.std()})
        )


RIGHT = [
    pytest.param(lambda v, b, c: v * c.standardize(b.reward, b.valid) + v**2, {}, id="masked statistics"),
    slow(lambda v, b, c: v**2 / b.valid, {}, id="infinite in filler"),
    slow(lambda v, b, c: v * jax.random.normal(c.key, v.shape), {}, id="its own noise"),
    slow(lambda v, b, c: ((v[..., None] - jnp.arange(11)) ** 2).mean(axis=-1), {}, id="11 of its own"),
    slow(lambda v, b, c: (v[0] - b.obs[1, :, 0])[None] ** 2, {"length": 1}, id="single transitions"),
    slow(lambda v, b, c: v * b.cost, {"edit": lambda batch: batch.replace(cost=batch.reward**2)}, id="its own field"),
    slow(lambda v, b, c: jax.lax.stop_gradient(v), {"untrained": ["slope", "offset"]}, id="untrained"),
    slow(lambda v, b, c: v + jnp.abs(v[..., None] - v[:, None, :]).min(axis=-1), {"pairs_rows": True}, id="pairs"),
]


@pytest.mark.parametrize(("per_row", "options"), RIGHT)
def test_a_right_loss_passes_and_its_learner_is_not_started(per_row, options):
    check_loss(learner := learner_of(per_row), **options)
    assert not learner.running


@pytest.mark.slow
def test_it_names_the_step_and_the_largest_part_that_gets_no_gradient():
    def only_the_actor(model, batch, context):
        return -unroll(model, batch).distribution.log_prob(batch.action) * batch.reward, {}, {}

    steps = {part: flowrl.LearningStep(only_the_actor, optax.sgd(0.1), params=[part]) for part in ("actor", "critic")}
    with pytest.raises(AssertionError, match=r"only_the_actor, in the step 'critic', gives no gradient to 'critic'\."):
        check_loss(flowrl.Learner(flowrl.Policy(SPACES, flowrl.ActorCritic), steps=steps))


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        (flowrl.PPOLoss(), {}, "takes a Learner, not a PPOLoss"),
        (FakeLearner(), {}, "takes a Learner"),
        (learner_of(squared), {"length": 0}, "length"),
        (learner_of(squared), {"untrained": "slop"}, "no parameters under 'slop'.*slope"),
        (learner_of(squared), {"edit": lambda batch: None}, "edit must return a Batch"),
    ],
)
def test_wrong_arguments_are_refused(learner, options, message):
    with pytest.raises(ConfigError, match=message):
        check_loss(learner, **options)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_the_made_up_batch_keeps_the_rules_of_a_real_one(length):
    batch = made_up_batch(POLICY, {}, length, 11)
    check_batch(batch)
    assert all(rows.any() for rows in (batch.terminated & batch.valid, batch.truncated & batch.valid, ~batch.valid))


@pytest.mark.slow
def test_it_takes_any_spaces_and_a_store():
    spaces = gym.spaces
    observations = {"image": spaces.Box(0, 255, (16, 16), np.uint8), "far": spaces.Box(300, 500, (1,))}
    observations |= {"choice": spaces.Discrete(3, start=-1), "action_mask": spaces.MultiBinary(5)}
    actions = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, (2,))])
    policy = flowrl.Policy(flowrl.Spaces(spaces.Dict(observations), actions), flowrl.ActorCritic)
    check_loss(flowrl.Learner(policy, flowrl.PPOLoss(), optax.sgd(0.1), prepare=flowrl.GAE()))
    with pytest.raises(AssertionError, match="regress gives no gradient"):
        check_loss(make_store())


DISCRETE, CONTINUOUS = {"env": "CartPole-v1"}, {"env": "Pendulum-v1"}
PLANS = [(name, {}) for name in registry.registered()]
PLANS += [("ppo", CONTINUOUS | {"memory": "gru"}), ("sac", DISCRETE)]
PLANS += [("dqn", {"quantiles": 11, "noisy": True}), ("cql", DISCRETE), ("iql", CONTINUOUS)]


def learners_in(name, settings):
    function = registry.find_plan(name)
    settings = needed_by(name.replace("-", "_")) | settings
    settings |= {"dataset": logs_of(settings["env"])} if "dataset" in settings else {}
    plan = function.build(function.make_config(settings))
    trainers = [one for one in plan.resources.values() if isinstance(one, flowrl.Trainer)]
    return list(dict.fromkeys(learner for trainer in trainers for learner in trainer.update_settings()))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), PLANS, ids=str)
def test_the_losses_of_each_built_in_plan_pass(name, settings):
    learners = learners_in(name, settings)
    assert learners
    for learner in learners:
        check_loss(learner, untrained=["critic"] * (name == "bc"))  # A clone has the network of the plan after it.


@pytest.mark.slow
def test_those_plans_have_every_public_loss():
    public = [getattr(module, name) for module in (flowrl, flowrl_plans) for name in module.__all__]
    losses = {one for one in public if inspect.isclass(one) and one.__name__.endswith("Loss")}
    checked = {type(step.loss) for plan in PLANS for one in learners_in(*plan) for step in one.steps.values()}
    assert flowrl.PPOLoss in losses
    assert losses <= checked, "add a plan or a setting that uses each to PLANS"
