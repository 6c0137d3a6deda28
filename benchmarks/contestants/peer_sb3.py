"""Stable-Baselines3, or SBX, which has the same interface: PPO, DQN and SAC."""

from __future__ import annotations

import functools
import importlib
import os
import statistics
import sys
from typing import Any

import gymnasium as gym
from job import Job

ENDLESS = 10**9
TUNED_ENVS, TUNED_STEPS = 8, 100_000


def tuned_ppo() -> dict[str, Any]:
    """RL Baselines3 Zoo's settings for CartPole-v1. The step size and the clip fall to 0 over `TUNED_STEPS`."""
    falling = {"learning_rate": lambda left: 1e-3 * max(left, 0), "clip_range": lambda left: 0.2 * max(left, 0)}
    return {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8, **falling}


def equal_work(job: Job) -> dict[str, Any]:
    work, round_steps = job.work, job.envs * job.work.fragment_length
    shared = {"learning_rate": work.learning_rate, "policy_kwargs": {"net_arch": list(work.hidden_sizes)}}
    if work.plan == "ppo":
        rows = round_steps // work.minibatches
        return {**shared, "n_steps": work.fragment_length, "batch_size": rows, "n_epochs": work.epochs}
    shared |= {
        "buffer_size": work.capacity,
        "learning_starts": work.warmup_rows,
        "batch_size": work.batch_size,
        "train_freq": work.fragment_length,
        "gradient_steps": round(round_steps * work.rows_per_env_step / work.batch_size),
    }
    if work.plan == "sac":
        return shared
    return shared | {
        "target_update_interval": round(work.target_every_updates * work.batch_size / work.rows_per_env_step),
        "exploration_fraction": work.epsilon_env_steps / ENDLESS,
        "exploration_final_eps": work.epsilon_end,
    }


def load(job: Job, library: str) -> Any:
    if library == "sbx":
        os.environ["PJRT_NPROC"] = str(job.threads)
        import jax

        jax.config.update("jax_cpu_enable_async_dispatch", job.settings.async_dispatch)
    import torch

    torch.set_num_threads(1 if library == "sbx" else job.threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    return getattr(importlib.import_module(library), job.work.plan.upper())


def make_envs(job: Job) -> Any:
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

    makers = [functools.partial(gym.make, job.work.env, disable_env_checker=True)]
    if job.start_up:
        return VecMonitor(DummyVecEnv(makers * TUNED_ENVS))
    return SubprocVecEnv(makers * job.envs, "fork") if job.settings.subprocesses else DummyVecEnv(makers * job.envs)


def main(job: Job, library: str) -> None:
    class Reporting(load(job, library)):
        def train(self, *arguments: Any, **options: Any) -> None:
            super().train(*arguments, **options)
            # PPO counts its epochs as updates.
            per_count = self.n_steps * self.n_envs // self.batch_size if job.work.plan == "ppo" else 1
            updates = self._n_updates * per_count
            returns = [episode["r"] for episode in self.ep_info_buffer]  # The last 100, if there is a monitor.
            mean_return = statistics.fmean(returns) if returns else None
            job.report(self.num_timesteps, updates * self.batch_size, updates, mean_return)

    options = tuned_ppo() if job.start_up else equal_work(job)
    model = Reporting("MlpPolicy", make_envs(job), seed=job.seed, device="cpu", **options)
    if not job.start_up:
        model.learn(ENDLESS, log_interval=None)
        return
    model.learn(TUNED_STEPS, log_interval=None)
    # The schedules have run out, but the last 100 episodes may yet catch up with the policy.
    model.train = lambda: report_only(model, job)
    model.learn(ENDLESS, log_interval=None, reset_num_timesteps=False)


def report_only(model: Any, job: Job) -> None:
    job.report(model.num_timesteps, 0, 0, statistics.fmean(episode["r"] for episode in model.ep_info_buffer))


if __name__ == "__main__":
    main(Job(), sys.argv[2])
