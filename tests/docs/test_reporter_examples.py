import pathlib
import runpy

import pytest

import flowrl
from flowrl.runs import recorded
from flowrl_plans import PPOConfig
from tests.runs import counting, toys

EXAMPLES = pathlib.Path(__file__).parents[2] / "docs" / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


def test_optuna_prunes_the_trials_that_are_behind(monkeypatch):
    """A plan whose return is its step size stands in for PPO, so that it is known which those are."""

    def plan(config):
        return counting.plan(returns=[config.learning_rate] * 99) | CountSteps()

    monkeypatch.setattr(recorded.RecordedRun, "report_due", True)
    monkeypatch.setattr("flowrl_plans.ppo", plan)
    trials = example("with_optuna")(PPOConfig(), trials=6, env_steps=16).trials
    pruned = [trial for trial in trials if trial.state.name == "PRUNED"]
    assert pruned
    assert all(trial.last_step < 15 for trial in pruned)
    assert max(trials, key=lambda trial: trial.params["learning_rate"]).state.name == "COMPLETE"


class CountSteps(flowrl.Operator):
    def process(self, item):
        self.context.count("env_steps")
        yield item


@pytest.mark.slow
def test_optuna_searches_over_ppo():
    study = example("with_optuna")(PPOConfig(**toys.SMALL), trials=2, env_steps=2000)
    assert study.best_value > 8


@pytest.mark.slow
def test_wandb_keeps_the_reports_in_an_offline_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / folder))
    wandb = pytest.importorskip("wandb")
    outcome = example("with_wandb")(PPOConfig(**toys.SMALL), env_steps=500)
    wandb.teardown()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert str(outcome.report["episode_return_mean"])[:8].encode() in log.read_bytes()
