"""Schedules for the settings of a plan's losses."""

import contextlib
import dataclasses
import functools
import inspect
import typing

import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

import flowrl
import flowrl_plans
from flowrl import ConfigError, Take
from tests.plans.toys import CONFIGS, compilations, counters, linear_for, settings_for

FALLING = optax.linear_schedule(1.0, 0.0, 4)


def make(name, schedules, loss=None, **settings):
    config = CONFIGS[name](**settings_for(name, env=counters(plan=name)[0], **settings))
    return getattr(flowrl_plans, name)(config, network=linear_for(name), loss=loss, schedules=schedules)


@pytest.mark.parametrize("name", [name for name in flowrl_plans.__all__ if name.islower()])
def test_every_plan_hands_on_the_same_keywords(name):
    plan = getattr(flowrl_plans, name)
    kind, keywords = typing.get_type_hints(plan)["config"], inspect.signature(plan).parameters
    assert "schedules" in keywords
    if not issubclass(kind, flowrl.PlanConfig):  # It has no workers to explore.
        return
    config = kind(**{"env": "flowrl/TwoCartPoles-v1"} if name == "league" else {})
    with pytest.raises(ConfigError, match="no setting 'absent'"):
        plan(config, schedules={"absent": FALLING})
    with pytest.raises(ConfigError, match="must be an Exploration"):
        plan(config, exploration=flowrl.GaussianNoise)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("ppo", {"clip": 0.01, "entropy_weight": 0.5, "gamma": 0.5, "gae_lambda": 0.25}),
        ("appo", {"kl_target": 1e-9, "clip": 0.01, "gamma": 0.5}),
        ("td3", {"target_noise": 0.75, "target_noise_clip": 0.25}),
        ("sac", {"temperature_rate": 0.5, "target_entropy": 3.0}),
    ],
)
def test_a_constant_schedule_trains_as_that_setting_does(name, values):
    fixed = make(name, None, **values)
    scheduled = make(name, {key: optax.constant_schedule(value) for key, value in values.items()})
    for one, other in zip(list(fixed | Take(4)), list(scheduled | Take(4)), strict=True):
        assert {key: other.metrics[key] for key in one.metrics} == pytest.approx(one.metrics, rel=1e-4, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "appo", "impala", "a2c", "dqn", "td3", "sac"])
def test_every_numeric_setting_of_a_built_in_loss_follows_a_schedule_or_is_refused(name):
    steps = make(name, None).resources["learner"].steps.values()
    fields = {field.name for step in steps for field in dataclasses.fields(step.loss) if "float" in field.type}
    accepted = {}
    for field in fields:
        with contextlib.suppress(ConfigError):
            make(name, {field: FALLING})
            accepted[field] = FALLING
    assert fields - accepted.keys() <= {"gamma", "kl_weight", "temperature"}
    (result,) = make(name, accepted) | Take(1)
    assert {key.partition("scheduled_")[2] for key in result.metrics} - {""} == accepted.keys()


def test_a_scheduled_temperature_is_that_of_the_same_update_and_compiles_nothing_anew():
    plan, counts = make("sac", {"temperature": FALLING}, temperature_rate=0.0), []
    with compilations() as compiled:
        results = list(plan | flowrl.Tap(lambda _: counts.append(len(compiled))) | Take(4))
    assert 0 < counts[1] == counts[-1]
    for key in ("actor_temperature", "critic_scheduled_temperature"):
        assert_allclose([result.metrics[key] for result in results], [1, 0.75, 0.5, 0.25])


def penalty(model, batch, context, weight=7.0):
    return weight + 0 * flowrl.unroll(model, batch).value, {}, {}


class Penalty:
    def __init__(self):
        self.weight = 7

    def __call__(self, model, batch, context):
        return penalty(model, batch, context, self.weight)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("a2c", functools.partial(penalty, weight=3.0)),
        pytest.param("a2c", penalty, marks=pytest.mark.slow),
        pytest.param("a3c", Penalty(), marks=pytest.mark.slow),
    ],
)
def test_a_loss_of_your_own_follows_a_schedule_and_goes_on_after_a_resume(name, loss, tmp_path):
    seen = []
    for updates in (2, 3):
        plan = make(name, {"weight": FALLING}, loss) | flowrl.Tap(lambda result: seen.append(result.metrics["loss"]))
        flowrl.train(plan, stop_updates=updates, run_dir=tmp_path, resume=True, progress=False)
    assert_allclose(seen, [1, 0.75, 0.5])


def test_a_loss_that_branches_on_a_scheduled_setting_is_told_why_it_fails():
    def branching(model, batch, context, weight=1.0):
        return penalty(model, batch, context, 1.0 if weight else 0.0)

    with pytest.raises(flowrl.StageError, match=r"scheduled setting \(weight\) is a traced array"):
        list(make("a2c", {"weight": FALLING}, branching) | Take(1))


def test_ppo_dqn_gives_each_loss_its_own():
    plan = flowrl_plans.ppo_dqn(flowrl_plans.PPODQNConfig(), schedules={"clip": FALLING, "huber_delta": FALLING})
    learners = plan.resources["policies"].update_settings()
    assert {one.policy.name: list(one.steps["main"].loss.schedules) for one in learners} == {
        "ppo": ["clip"],
        "dqn": ["huber_delta"],
    }


@pytest.mark.parametrize(
    ("name", "schedules", "settings", "message"),
    [
        ("ppo", {"entropy_wieght": FALLING}, {}, "did you mean 'entropy_weight'"),
        ("ppo", {"learning_rate": FALLING}, {}, "pass an optimizer"),
        ("ppo", {"clip": FALLING}, {"clip": 0.1}, "clip would have no effect, because the plan was given a schedule"),
        ("ppo", {"clip": 0.1}, {}, "such as optax.linear_schedule"),
        ("ppo", {"clip": lambda updates: 0.2 if updates < 5 else 0.1}, {}, "must be a JAX function"),
        ("ppo", {"clip": lambda updates: jnp.ones(2)}, {}, r"not to the shape \(2,\)"),
        ("ppo", FALLING, {}, "must be a dict"),
        ("dqn", {"double": FALLING}, {}, "True is not a number"),
        ("dqn", {"gamma": FALLING}, {}, "NStepReturns has discounted"),
        ("appo", {"kl_weight": FALLING}, {}, "it adapts to kl_target"),
        ("appo", {"kl_target": FALLING}, {"kl_weight": 0.0}, "kl_weight is 0"),
        ("sac", {"temperature": FALLING}, {}, "set temperature_rate to 0"),
        ("sac", {"target_entropy": FALLING}, {"temperature_rate": 0.0}, "temperature_rate is 0"),
        ("ddpg", {"target_noise_clip": FALLING}, {}, "target_noise is 0"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_when_the_plan_is_made(name, schedules, settings, message):
    with pytest.raises(ConfigError, match=message):
        make(name, schedules, **settings)
