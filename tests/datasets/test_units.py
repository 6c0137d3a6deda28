"""Logs and an env may state other bounds for the same values. No policy's actions may change unnoticed by that."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from flowrl import ActorCritic, ConfigError, Policy, Spaces
from flowrl.cli.eval import run as evaluate
from flowrl.datasets.fit import playing_misfit
from flowrl.datasets.units import check_units, units_of
from flowrl_plans import BCConfig, SACConfig, bc, sac
from tests.datasets import logs
from tests.runs import toys

ANY, TWO = logs.NUMBER, logs.TWO


def image(high, dtype=np.uint8):
    return Box(0, high, (16, 16, 1), dtype)


@pytest.mark.parametrize(
    ("logged", "env", "message"),
    [
        ((ANY, Box(-1, 1)), (ANY, Box(-2, 2)), "actions from -1 to 1, and this run has them from -2 to 2"),
        ((ANY, Box(-np.inf, np.inf)), (ANY, Box(0, 0.4)), "actions from -inf to inf, .* from 0 to 0.4,"),
        ((ANY, Dict(a=Box(0, 1, (2,)))), (ANY, Dict(a=Box(0, np.float32([1, 2])))), r"actions/a .* to \[1, 2\]"),
        ((ANY, TWO), (ANY, Discrete(2, start=-1)), "actions from 0 to 1, .* from -1 to 0"),
        ((Discrete(3), TWO), (Discrete(3, start=1), TWO), "observations from 0 to 2, .* from 1 to 3"),
        ((image(255), TWO), (image(1), TWO), "observations as pixels that are divided by 255, .* divided by 1,"),
        ((image(np.inf, np.float32), TWO), (image(4095, np.uint16), TWO), "divided by 1, .* divided by 4095"),
    ],
)
def test_bounds_that_scale_a_field_must_be_those_that_the_weights_learned(logged, env, message):
    with pytest.raises(ConfigError, match=message):
        check_units(units_of(Spaces(*logged)), Spaces(*env))


def test_bounds_that_scale_nothing_and_their_precision_may_differ():
    logged = Spaces(Dict(x=ANY, image=image(np.inf, np.float32)), Box(-0.0, 0.4, dtype=np.float64))
    check_units(units_of(logged), Spaces(Dict(x=Box(3, 4), image=image(9, np.float32)), Box(0, 0.4)))


@pytest.mark.parametrize(("bound", "warnings"), [(1, 1), (2, 0), (np.inf, 0)])
def test_logs_that_state_other_action_bounds_keep_their_units_with_a_warning(bound, warnings, tmp_path, caplog):
    path = logs.store(tmp_path, [logs.episode([0], actions=np.ones((1, 1)))], ANY, Box(-bound, bound))
    assert (logs.sample(path, policy=Policy(Spaces(ANY, Box(-2, 2)), ActorCritic)).action == 0.5).all()
    assert len(caplog.messages) == caplog.text.count("actions from -1 to 1, and the env has them from -2") == warnings


@pytest.mark.slow
def test_a_clone_neither_starts_a_plan_nor_resumes_in_an_env_that_would_double_its_actions(tmp_path):
    both = gym.make("Pendulum-v1").observation_space, Box(-1, 1)
    settings = {"hidden_sizes": (4,), "dataset": logs.store(tmp_path / "logs", [logs.drawn(*both)], *both)}
    toys.train(bc(BCConfig(**settings, head="sac")), run_dir=tmp_path / "clone", stop_updates=1)
    online = sac(SACConfig(env="Pendulum-v1", hidden_sizes=(4,), executor="inline"))
    with pytest.raises(ConfigError, match="learned actions from -1 to 1, and this run has them from -2 to 2"):
        toys.train(online, init_from=tmp_path / "clone", stop_updates=1)
    evaluated = bc(BCConfig(**settings, head="sac", env="Pendulum-v1"))
    with pytest.raises(ConfigError, match="learned actions from -1 to 1"):
        toys.train(evaluated, run_dir=tmp_path / "clone", resume=True, stop_updates=100)


@pytest.mark.parametrize(
    ("policy", "env", "message"),
    [
        ((ANY, Box(-1, 1)), (Box(0, 9, dtype=int), Box(-2, 2)), None),
        ((image(255), Box(0, 0.7, dtype=np.float64)), (image(1), Box(0, 0.7)), None),
        ((ANY, Box(0, 0.4)), (ANY, Box(0, 0.4, dtype=np.float64)), None),
        ((ANY, Box(-2, 2)), (ANY, Box(-1, 1)), "actions are Box(-2.0, 2.0"),
        ((ANY, Box(0, 2)), (ANY, Box(0, 2, dtype=int)), "actions are Box(0.0, 2.0"),
        ((image(1), TWO), (image(255), TWO), "observations are Box(0, 1"),
        ((ANY, TWO), (ANY, Discrete(3)), "actions are Discrete(2), not Discrete(3)"),
    ],
)
def test_a_saved_policy_plays_where_each_side_takes_all_that_the_other_gives(policy, env, message):
    misfit = playing_misfit(Spaces(*policy), Spaces(*env))
    assert misfit is None if message is None else misfit.startswith(message)


@pytest.mark.slow
def test_playing_in_an_env_with_wider_actions_says_that_they_are_not_rescaled(tmp_path, caplog):
    both = gym.make("Pendulum-v1").observation_space, Box(-1, 1)
    dataset = logs.store(tmp_path / "logs", [logs.drawn(*both)], *both)
    toys.train(bc(BCConfig(dataset=dataset, hidden_sizes=(4,))), run_dir=tmp_path / "clone", stop_updates=1)
    evaluate([str(tmp_path / "clone"), "--env", "Pendulum-v1", "--episodes", "1"])
    assert "the env gets them as they are, not rescaled" in caplog.text
