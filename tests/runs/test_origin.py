"""What a run that was started from Python records of its settings."""

import json

import numpy as np
import optax
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import flowrl
import flowrl_plans
from flowrl.cli.main import main
from flowrl.runs.config.options import RunOptions
from flowrl.runs.curves import PastRun, group_runs
from flowrl.runs.origin import UNSTORABLE, find_settings
from flowrl.runs.reporting.metrics import read_reports
from flowrl_plans import PPOConfig, ppo
from tests.datasets.logs import needed_by
from tests.runs import toys
from tests.runs.make_saved import config_class


def settings(plan, seed=None):
    return find_settings(plan, RunOptions(), seed, None)


def test_the_command_line_repeats_it_exactly(tmp_path):
    first = toys.train(toys.ppo(env=CartPoleEnv, seed=3, learning_rate=0.01), run_dir=tmp_path / "a", stop_updates=5)
    stored = json.loads((tmp_path / "a" / "config.json").read_text())
    assert (stored["format_version"], stored["plan"], stored["seed"]) == (1, "ppo", 3)
    assert main(["train", "--config", str(tmp_path / "a" / "config.json"), "--run-dir", str(tmp_path / "b")]) == 0
    *_, again = read_reports(tmp_path / "b")
    for name in ("updates", "env_steps", "episode_return_mean"):
        assert again[name] == first.report[name]


def changed_in_place(change):
    def make(config):
        change((plan := ppo(config)).resources)
        return plan

    return make


@pytest.mark.parametrize("name", list(filter(str.islower, flowrl_plans.__all__)))
def test_each_built_in_plan_is_recorded_under_its_own_name(name):
    config = config_class(name)(**({"env": "flowrl/TwoCartPoles-v1"} if name == "league" else needed_by(name)))
    assert settings(getattr(flowrl_plans, name)(config))["plan"] == name.replace("_", "-")


def test_a_config_with_fields_that_the_command_line_lacks_is_not_named():
    class Mine(PPOConfig):
        bonus: float = 1.0

    assert settings(ppo(Mine())) == settings(ppo(PPOConfig()) | flowrl.Take(1)) | {"bonus": 1.0}


@pytest.mark.parametrize(
    ("make", "seed"),
    [
        (lambda config: ppo(config) | flowrl.Take(3), None),
        (lambda config: ppo(config, optimizer=optax.sgd(0.1)), None),
        (lambda config: ppo(config, network=flowrl.ActorCritic), None),
        (lambda config: ppo(config, loss=flowrl.PPOLoss(clip=0.1)), None),
        (changed_in_place(lambda resources: setattr(resources["learner"], "epochs", 1)), None),
        (changed_in_place(lambda resources: resources["workers"].set_env_params(gravity=1.0)), None),
        (ppo, 9),
    ],
)
def test_a_plan_that_its_name_would_not_give_is_not_named(make, seed):
    config = PPOConfig(gamma=0.5)
    assert settings(ppo(config)) == {"plan": "ppo", **settings(make(config), seed)}
    assert "plan" not in settings(make(config), seed)


def test_an_env_that_text_cannot_say_is_not_taken_for_the_default(tmp_path, capsys):
    stored = settings(ppo(PPOConfig(env=lambda: CartPoleEnv())))
    assert stored["env"] == UNSTORABLE
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert main(["train", "--config", str(tmp_path / "config.json")]) == 2
    assert UNSTORABLE in capsys.readouterr().err


class Sized(CartPoleEnv):
    def __init__(self, size, scale):
        assert (size, scale) == ((3, 3), 2)
        super().__init__()


def test_an_envs_tuples_and_numpy_numbers_come_back_in_a_resume_and_an_evaluation(tmp_path):
    plan = toys.ppo(env=Sized, env_kwargs={"size": (3, 3), "scale": np.float32(2)})
    toys.train(plan, run_dir=tmp_path, stop_updates=0)
    assert main(["train", "--resume", "--run-dir", str(tmp_path)]) == 0
    assert main(["eval", str(tmp_path), "--episodes", "1e0"]) == 0


def test_runs_whose_envs_text_cannot_say_are_not_taken_for_seeds_of_one_experiment(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"plan": "ppo", "env": UNSTORABLE}))
        (tmp_path / name / "metrics.jsonl").write_text('{"elapsed_s": 1, "env_steps": 1, "updates": 1}\n')
    assert len(group_runs([PastRun.read(tmp_path / name) for name in "ab"])) == 2
