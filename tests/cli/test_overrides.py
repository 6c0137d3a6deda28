"""An override merges over what was given before, and whatever gives way is named."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import pytest

import flowrl
from flowrl.cli.arguments import read_settings
from flowrl.cli.evaluation.env import choose_env
from flowrl.cli.flags import take
from flowrl.cli.main import main
from flowrl.cli.merging import merge_on_resume, merge_settings
from flowrl.runs.config.options import RunOptions
from flowrl.runs.origin import find_settings
from tests.envs import multi_agent_fakes as games
from tests.runs import toys

HERE = "tests.cli.test_overrides"


class Settings(flowrl.Config):
    env_kwargs: Mapping[str, Any] = flowrl.option({}, "")
    gamma: float = 0.99


def plan(config: Settings):
    return flowrl.Stream(range(1)) | flowrl.Map(str)


class Product(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, a=1, b=1):
        self.pay, self.episodes = float(a * b), 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.episodes += 1
        return 0, self.pay, True, False, {"pay": self.pay} | ({} if self.episodes % 4 else {"won": True})


@pytest.mark.parametrize(
    ("override", "expected", "named"),
    [
        ({"env_kwargs": {"a": 2}}, {"a": 2, "deep": {"x": 1, "y": 1}}, ""),
        ({"env_kwargs": {"deep": {"x": 2}}, "env": "A"}, {"a": 1, "deep": {"x": 2, "y": 1}}, ""),
        ({"env": "B"}, {"a": 1, "deep": {"x": 1, "y": 1}}, ""),
        ({"env_kwargs": {"a": 2}, "env": "B"}, {"a": 2}, "env_kwargs['deep']"),
        ({"env_kwargs": {}}, {}, "env_kwargs['a'], env_kwargs['deep']"),
    ],
)
def test_mappings_merge_key_by_key(override, expected, named, caplog):
    base = {"env": "A", "env_kwargs": {"a": 1, "deep": {"x": 1, "y": 1}}}
    assert merge_settings([base, override])["env_kwargs"] == expected
    assert [message.partition(":")[0] for message in caplog.messages] == [f"dropped {named}"] * bool(named)


def test_flags_merge_over_a_file_and_a_resumed_run_and_a_file_that_resets_a_flag_is_named(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("a.yaml").write_text(f"plan: {HERE}:plan\nenv_kwargs: {{a: 1, b: 1}}\ngamma: 0.5\n")

    def stored(*flags):
        assert main(["train", "--run-dir", "run", "--resume", *flags]) == 0
        settings = json.loads(pathlib.Path("run/config.json").read_text())
        return settings["env_kwargs"], settings["gamma"], capsys.readouterr().err

    job = ["--config", "a.yaml", "--env-kwargs", "{a: 2}", "--gamma", "0.9"]
    assert stored(*job) == stored(*job) == ({"a": 2, "b": 1}, 0.9, "")
    assert stored("--env-kwargs", "{c: 3}") == ({"a": 2, "b": 1, "c": 3}, 0.9, "")
    *values, said = stored("--config", "a.yaml")
    assert values == [{"a": 1, "b": 1, "c": 3}, 0.5]
    assert "gamma from 0.9 to 0.5" in said


def test_a_presets_key_and_a_stop_condition_that_give_way_on_a_resume_are_named(caplog):
    stored = {"env_kwargs": {"a": 2}, "stop_return": 5.0}
    flags = {"env_kwargs": {"b": 3}, "stop_updates": 9}
    assert merge_on_resume({"env_kwargs": {"a": 1}}, stored, {}, flags) == {**flags, "env_kwargs": {"a": 2, "b": 3}}
    assert "keeps its own env_kwargs" in caplog.text
    assert "drops its stop_return=5.0" in caplog.text


def test_a_script_that_resumes_without_a_stored_setting_is_told(tmp_path, caplog):
    options = RunOptions(run_dir=tmp_path, resume=True)
    (tmp_path / "config.json").write_text(json.dumps(find_settings(toys.ppo(gamma=0.9, seed=1), options, None, None)))
    find_settings(toys.ppo(seed=2), options, None, None)
    assert [message.partition("; ")[2] for message in caplog.messages] == ["it changes gamma from 0.9 to 0.99"]


def test_a_script_that_resumes_with_fewer_env_arguments_or_checkpoints_is_told(tmp_path, caplog):
    (tmp_path / "config.json").write_text(json.dumps({"env_kwargs": {"a": 5, "b": 6}, "keep_checkpoints": 9}))
    find_settings(toys.ppo(env=Product, env_kwargs={"a": 5}), RunOptions(run_dir=tmp_path, resume=True), None, None)
    assert "env_kwargs from {'a': 5, 'b': 6} to {'a': 5}, keep_checkpoints from 9 to 3" in caplog.text


def test_an_env_parameter_of_the_run_does_not_undo_a_flag(caplog):
    env = choose_env({"env": "Pendulum-v1", "env_kwargs": {}, "env_params": {"g": 1, "m": 2}}, None, {"g": 5})
    assert (env.kwargs, env.params) == ({"g": 5}, {"m": 2})
    assert "takes the place of the run's env parameter g" in caplog.text


@pytest.mark.parametrize(
    ("own", "given", "kept"),
    [
        (f"{HERE}:Product", None, True),
        (f"{HERE}:Product", f"{HERE}:Product", True),
        (None, f"{HERE}:Product", True),
        (None, "CartPole-v1", False),
        (f"{HERE}:Product", "CartPole-v1", False),
    ],
)
def test_eval_keeps_the_runs_arguments_and_parameters_or_names_them(own, given, kept, caplog):
    env = choose_env({"env": own, "env_kwargs": {"a": 5, "b": 6}, "env_params": {"pay": 1}}, given, {"a": 2})
    assert (env.kwargs, env.params) == (({"a": 2, "b": 6}, {"pay": 1}) if kept else ({"a": 2}, {}))
    assert ("does not get env_kwargs['b'], the env parameter 'pay'" in caplog.text) != kept


def test_eval_gives_the_figures_of_training_also_from_a_checkpoint_without_a_list_of_keys(
    tmp_path, monkeypatch, capsys
):
    trained = toys.ppo(env=Product, env_kwargs={"a": 5, "b": 6}, info_keys=("pay", "won"))
    report = toys.train(trained, run_dir=tmp_path / "a", stop_updates=1).report
    expected = {name: value for name, value in report.items() if name.startswith("episode_")}
    assert (expected["episode_info/pay"], expected["episode_info/won"]) == (30, 0.25)

    def figures(*flags):
        assert main(["eval", str(tmp_path / "a"), "--json", "--episodes", "4", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert figures().items() >= expected.items()
    assert figures("--env-kwargs", "{a: 2}")["episode_return_mean"] == 12
    (tmp_path / "a" / "config.json").unlink()
    decode = flowrl.cli.evaluation.env.decode

    def as_earlier(data, arrays):
        return decode({k: v for k, v in data.items() if k != "info_keys"} if isinstance(data, dict) else data, arrays)

    monkeypatch.setattr(flowrl.cli.evaluation.env, "decode", as_earlier)
    assert figures().items() >= expected.items()


class Tells(games.Staggered):
    def step(self, actions):
        *results, _ = super().step(actions)
        return *results, {agent: {"steps": self.steps} for agent in actions}


def test_eval_with_many_agents_gives_the_figures_of_training(tmp_path, capsys):
    store = games.make_store()
    store.add("agent_1", trainable=False)
    trained = games.training(Tells, store, info_keys=["steps"], length=8) | flowrl.Take(2)
    report = toys.train(trained, run_dir=tmp_path).report
    expected = {name: value for name, value in report.items() if "episode_" in name}
    assert (expected["episode_return_mean"], expected["episode_info/steps"]) == (3 + 21, 6)
    assert main(["eval", str(tmp_path), "--json", "--episodes", "1"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= expected.items()
    assert main(["eval", str(tmp_path), "--episodes", "2", "--max-episode-steps", "3"]) == 0
    assert "2 of 2 episodes were cut off after 3 steps" in capsys.readouterr().err


def test_a_resume_drops_a_stored_setting_that_a_flag_makes_idle_but_not_one_that_is_given_again(tmp_path, caplog):
    stored = {"plan": "appo", "num_learners": 2, "gpus_per_learner": 1, "resources_per_learner": {"a": 1}, "seed": 7}
    (tmp_path / "config.json").write_text(json.dumps(stored))

    def config(*flags):
        arguments = ["--run-dir", str(tmp_path), "--resume", *flags]
        found, settings = read_settings(arguments, "train", {"the run": RunOptions})
        return found.make_config(take(settings, found.config_class))

    assert (config().gpus_per_learner, caplog.text) == (1, "")
    alone = config("--num-learners", "1")
    assert (alone.num_learners, alone.gpus_per_learner, alone.resources_per_learner, alone.seed) == (1, 0, {}, 7)
    assert "drops its gpus_per_learner=1" in caplog.text
    with pytest.raises(flowrl.ConfigError, match="gpus_per_learner would have no effect"):
        config("--num-learners", "1", "--gpus-per-learner", "1")
