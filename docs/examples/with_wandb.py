"""Logs a run to Weights & Biases, offline: `pip install wandb`, then `python with_wandb.py`."""

import dataclasses
import os

import flowrl
from flowrl_plans import PPOConfig, ppo


def main(config: PPOConfig, env_steps: int) -> flowrl.Outcome:
    os.environ["WANDB_ERROR_REPORTING"] = "false"  # Else even an offline run reports to W&B. It is read on import.
    import wandb

    with wandb.init(project="flowrl", config=dataclasses.asdict(config), mode="offline") as tracked:
        tracked.define_metric("*", step_metric="env_steps")
        return flowrl.train(ppo(config), stop_env_steps=env_steps, reporters=[tracked.log])


if __name__ == "__main__":
    main(PPOConfig(env="CartPole-v1"), env_steps=100_000)
