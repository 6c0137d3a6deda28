"""Searches for a step size, and prunes poor trials early: `pip install optuna`, then `python with_optuna.py`."""

import dataclasses
from typing import Any

import optuna

import flowrl
from flowrl_plans import PPOConfig, ppo


def objective(trial: optuna.Trial, shared: PPOConfig, env_steps: int) -> float:
    config = dataclasses.replace(shared, learning_rate=trial.suggest_float("learning_rate", 1e-6, 1e-2, log=True))

    def prune(report: dict[str, Any]) -> None:
        if report["episode_return_mean"] is not None and report["env_steps"] < env_steps:
            trial.report(report["episode_return_mean"], step=report["env_steps"])
            if trial.should_prune():
                raise optuna.TrialPruned  # flowrl.train closes the run, and then raises this.

    outcome = flowrl.train(ppo(config), stop_env_steps=env_steps, reporters=[prune], progress=False)
    return float(outcome.report["episode_return_mean"])


def main(shared: PPOConfig, trials: int, env_steps: int) -> optuna.Study:
    # Reports come by the clock, so no two trials report at the same steps. This pruner does not need them to.
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=env_steps // 8, reduction_factor=2)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(lambda trial: objective(trial, shared, env_steps), n_trials=trials)
    return study


if __name__ == "__main__":
    print(main(PPOConfig(env="CartPole-v1"), trials=8, env_steps=200_000).best_params)
