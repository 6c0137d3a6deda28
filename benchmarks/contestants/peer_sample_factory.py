"""Sample Factory's APPO."""

from __future__ import annotations

import functools
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from atari import game_options
from job import Job
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner


class Games(gym.Env):
    """ale-py's vector env as Sample Factory takes one: as many agents. Its Gymnasium is too old for ale-py's class."""

    is_multiagent = True

    def __init__(self, env_id: str, count: int) -> None:
        from ale_py import roms
        from ale_py._ale_py import ALEVectorInterface

        options = game_options(env_id)
        rom = roms.get_rom_path(options.pop("game"))
        self._ale = ALEVectorInterface(rom_path=rom, num_envs=count, autoreset_mode="SameStep", **options)
        self.num_agents = count
        self.observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        self.action_space = gym.spaces.Discrete(len(self._ale.get_action_set()))

    def reset(self, **_: Any) -> Any:
        return self._ale.reset(np.arange(self.num_agents), np.full(self.num_agents, -1))[0], {}

    def step(self, actions: Any) -> Any:
        self._ale.send(np.asarray(actions, np.int32), np.ones(self.num_agents, np.float32))
        obs, rewards, terminated, truncated, _ = self._ale.recv()
        return obs, rewards.astype(np.float32), terminated, truncated, {}


class Together(gym.Env):
    """Ordinary envs as the agents of one, which spares Sample Factory its own costs for each env and step."""

    is_multiagent = True

    def __init__(self, env_id: str, count: int) -> None:
        self._envs = [gym.make(env_id, disable_env_checker=True) for _ in range(count)]
        self.num_agents = count
        self.observation_space, self.action_space = self._envs[0].observation_space, self._envs[0].action_space

    def reset(self, **_: Any) -> Any:
        return np.stack([env.reset()[0] for env in self._envs]), {}

    def step(self, actions: Any) -> Any:
        obs = np.empty((self.num_agents, *self.observation_space.shape), np.float32)
        rewards, (terminated, truncated) = np.empty(self.num_agents, np.float32), np.empty((2, self.num_agents), bool)
        for index, (env, action) in enumerate(zip(self._envs, actions.tolist(), strict=True)):
            obs[index], rewards[index], ended, cut_off, _ = env.step(action)
            terminated[index], truncated[index] = ended, cut_off
            if ended or cut_off:
                obs[index] = env.reset()[0]
        return obs, rewards, terminated, truncated, {}


def make_env(env_id: str, together: int | None, *_: Any, **__: Any) -> Any:
    if together is None:
        return gym.make(env_id, disable_env_checker=True)
    return (Games if env_id.startswith("ALE/") else Together)(env_id, together)


class Reporter(AlgoObserver):
    def __init__(self, job: Job, batches: int) -> None:
        self._job, self._batches = job, batches

    def on_training_step(self, runner: Any, training_iteration_since_resume: int) -> None:
        """Sample Factory holds its samplers back rather than drop steps, so the steps are the rows trained on."""
        updates = training_iteration_since_resume * self._batches
        rows = updates * self._job.work.batch_rows
        self._job.report(rows, rows, updates)


def main(job: Job) -> None:
    work, settings, pixels = job.work, job.settings, job.work.env.startswith("ALE/")
    workers, together = 1 if settings.serial else work.num_workers, pixels or getattr(settings, "together", False)
    per_split = job.envs // workers // settings.splits
    register_env("workload", functools.partial(make_env, work.env, per_split if together else None))
    # In serial mode it trains on whole rounds: several batches, once each.
    batches = job.envs * work.fragment_length // work.batch_rows if settings.serial else 1
    flags = {
        "env": "workload",
        "train_dir": job.folder,
        "device": "cpu",
        "seed": job.seed,
        "serial_mode": settings.serial,
        "async_rl": not settings.serial,
        "batched_sampling": together or settings.batched,
        "num_workers": workers,
        "worker_num_splits": settings.splits,
        "num_envs_per_worker": settings.splits * (1 if together else per_split),
        "rollout": work.fragment_length,
        "batch_size": work.batch_rows,
        "num_batches_per_epoch": batches,
        "num_epochs": work.epochs,
        "learning_rate": work.learning_rate,
        "use_rnn": False,
        "normalize_input": False,
        "normalize_returns": False,
        "decorrelate_envs_on_one_worker": False,
        "set_workers_cpu_affinity": False,
        "actor_critic_share_weights": pixels,
        "nonlinearity": "relu" if pixels else "tanh",
    }
    if pixels:
        flags |= {"encoder_conv_architecture": "convnet_atari", "obs_scale": 255, "reward_clip": 1}
    argv = [f"--{name}={value}" for name, value in flags.items()]
    argv += [] if pixels else ["--encoder_mlp_layers", *map(str, work.hidden_sizes)]
    torch.set_num_threads(job.threads)  # Its own processes each take one.
    torch.distributions.Distribution.set_default_validate_args(False)
    _, runner = make_runner(parse_full_cfg(parse_sf_args(argv)[0], argv))
    runner.register_observer(Reporter(job, batches))
    raise SystemExit(runner.init() or runner.run())


if __name__ == "__main__":
    main(Job())
