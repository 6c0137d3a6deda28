"""Every setting reaches its plan or is refused, and so is an env or a size that a plan cannot handle."""

import dataclasses
import typing

import cloudpickle
import gymnasium as gym
import numpy as np
import optax
import pytest
from gymnasium import spaces

import flowrl
import flowrl_plans
from flowrl import ConfigError
from tests.plans.toys import CONFIGS, CONTINUOUS, DETERMINISTIC, PLANS, Q_LEARNING, Linear, make_plan, settings_for
from tests.tiers import quick_only

# The settings that others depend on are all turned on. Building a plan starts nothing.
ALL_ON = {"executor": "ray", "num_workers": 2, "eval_every_updates": 10, "decay_updates": 100}
ALL_ON["rescale_values"] = False  # It rules out quantiles.
ANY_TYPE = [64, 0.5, "Acrobot-v1", "auto", ("a",), (8,), {"a": 1}, {"a": "b"}, ("gymnasium:Wrapper",)]


def fingerprint(name, config):
    """Everything that the stages and resources hold, down to the closures of the optimizer."""
    return cloudpickle.dumps(getattr(flowrl_plans, name)(config).stages)


def other_values(kind, value):
    if isinstance(value, bool):
        return [not value]
    nearby = [2 * value, value / 2, value + 1] if isinstance(value, int | float) else []
    literals = [option for part in (kind, *typing.get_args(kind)) for option in typing.get_args(part)]
    return [other for other in [*nearby, *[o for o in literals if isinstance(o, str)], *ANY_TYPE] if other != value]


def idle_fields(name, config_class):
    settings = settings_for(name, **ALL_ON)
    config = config_class(**settings)
    unchanged, kinds = fingerprint(name, config), typing.get_type_hints(config_class)
    idle = []
    for field in dataclasses.fields(config):
        for value in other_values(kinds[field.name], getattr(config, field.name)):
            try:
                changed = fingerprint(name, config_class(**{**settings, field.name: value}))
            except ConfigError as error:
                if "no effect" in str(error) or (field.name == "dataset" and isinstance(value, str)):
                    break  # The plan has looked for that dataset.
                if value is True and str(error).startswith(f"{field.name} needs"):
                    break
                continue
            if changed == unchanged:
                idle.append(field.name)
            break
        else:
            pytest.fail(f"add a valid value for {field.name} to ANY_TYPE")
    return idle


@pytest.mark.parametrize("name", quick_only(CONFIGS, "ppo", "apex", "sac"))
def test_every_setting_changes_the_plan_or_is_refused(name):
    class WithSpare(CONFIGS[name]):
        spare: int = flowrl.option(1, "Nothing reads this, which shows that the check can tell.")

    assert idle_fields(name, WithSpare) == ["spare"]


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize(
    ("setting", "beside"),
    [
        ({"hidden_sizes": (3, 5, 7)}, {"network": Linear}),
        ({"learning_rate": 0.123}, {"optimizer": optax.sgd(1.0)}),
        ({"max_gradient_norm": 0.123}, {"optimizer": optax.sgd(1.0)}),
        ({"final_learning_rate": 0.123}, {"decay_updates": None}),
        ({"eval_episodes": 123}, {"eval_every_updates": 0}),
        ({"address": "auto"}, {"executor": "inline"}),
    ],
    ids=lambda part: next(iter(part)),
)
def test_a_setting_that_another_choice_makes_idle_is_refused(name, setting, beside):
    with pytest.raises(ConfigError, match=f"{next(iter(setting))} would have no effect"):
        make_plan(name, **setting, **beside)


def with_spaces(observation_space, action_space):
    return type("Spaced", (gym.Env,), {"observation_space": observation_space, "action_space": action_space})


BOX, TWO = spaces.Box(0, 1, (2,)), spaces.Discrete(2)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        *[(name, {"env": with_spaces(BOX, BOX)}, "needs Discrete actions") for name in Q_LEARNING],
        *[(name, {"env": with_spaces(BOX, spaces.MultiBinary(2))}, "needs Discrete ") for name in ("dqn", "sac")],
        *[(name, {"env": with_spaces(BOX, TWO)}, "needs Box actions") for name in DETERMINISTIC],
        *[(name, {"env": with_spaces(BOX, spaces.Box(0, np.inf))}, "give it finite bounds") for name in CONTINUOUS],
        ("ppo", {"global_state": True}, "global_state would have no effect"),
        ("ppo", {"cnn": "nature"}, "the observations hold no image"),
        ("ppo", {"cnn": "nature", "env": with_spaces(spaces.Box(0, 1, (20, 20, 3)), TWO)}, "set cnn to impala"),
        ("ppo", {"env": with_spaces(spaces.Dict(action_mask=spaces.MultiBinary(3)), TWO)}, "a vector of 2 entries"),
        ("ppo", {"env": with_spaces(spaces.Dict(action_mask=spaces.MultiBinary(2)), BOX)}, "nothing to mask"),
        ("r2d2", {"batch_size": 20}, "multiple"),
        *[(name, {"env": with_spaces(BOX, spaces.Text(3))}, "actions must be") for name in PLANS],
        *[(name, {"env": with_spaces(spaces.Sequence(TWO), TWO)}, "observations must be") for name in PLANS],
        ("dqn", {"env": with_spaces(BOX, BOX), "network": Linear}, "needs Discrete actions"),
        ("ppo", {"env": with_spaces(BOX, spaces.MultiBinary(2)), "network": Linear}, "actions have the shape"),
        ("ppo", {"num_workers": 2, "batch_rows": 48}, "whole rounds of 32 rows"),
        ("ppo", {"minibatches": 5}, "does not divide a batch's 16 rows"),
        ("appo", {"batch_rows": 40}, "fragments have 16 rows"),
        ("appo", {"minibatches": 4}, "does not divide a batch's 2 columns"),
        ("apex", {"capacity": 100, "warmup_rows": 101}, "more than the buffer's capacity"),
    ],
)
def test_what_a_plan_cannot_handle_is_refused_before_any_actor_starts(name, settings, message, monkeypatch):
    monkeypatch.setattr(flowrl.RolloutWorkers, "start", lambda self: pytest.fail("the workers were started"))
    monkeypatch.setattr(flowrl.RolloutWorkers, "close", lambda self: None)
    with pytest.raises(ConfigError, match=message):
        next(iter(make_plan(name, **settings)))
