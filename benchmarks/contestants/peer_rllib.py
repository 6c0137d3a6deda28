"""RLlib, on its default API stack: PPO, APPO, DQN and SAC. The harness runs it with no network but loopback."""

from __future__ import annotations

import pathlib
import statistics
from typing import Any

import gymnasium as gym
import numpy as np
import ray
import torch
from job import Job
from ray.rllib.algorithms import APPOConfig, DQNConfig, PPOConfig, SACConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.tune import register_env


def ppo(job: Job) -> Any:
    work, rows = job.work, job.envs * job.work.fragment_length
    return separate_nets(PPOConfig(), job).training(
        lr=work.learning_rate,
        train_batch_size_per_learner=rows,
        minibatch_size=rows // work.minibatches,
        num_epochs=work.epochs,
        use_kl_loss=False,
    )


def appo(job: Job) -> Any:
    config = APPOConfig().training(
        lr=job.work.learning_rate,
        train_batch_size_per_learner=job.work.batch_rows,
        use_circular_buffer=False,  # It would train on each batch twice, and drop others.
        simple_queue_size=2,
    )
    config.timeout_s_sampler_manager = job.settings.wait_s  # At 0 the driver spins, and takes a core.
    if not job.work.env.startswith("ALE/"):
        return separate_nets(config, job)
    from rllib_pixels import NatureModule, make_games

    register_env("games", make_games)
    config.environment("games", env_config={"id": job.work.env}, clip_rewards=job.work.clip_rewards)
    config.env_runners(gym_env_vectorize_mode="vector_entry_point")
    return config.rl_module(rl_module_spec=RLModuleSpec(module_class=NatureModule))


def dqn(job: Job) -> Any:
    work = job.work
    return replaying(DQNConfig(), job).training(
        lr=work.learning_rate,
        double_q=work.double,
        dueling=work.dueling,
        epsilon=[(0, work.epsilon_start), (work.epsilon_env_steps, work.epsilon_end)],
        target_network_update_freq=round(work.target_every_updates * work.batch_size / work.rows_per_env_step),
    )


def sac(job: Job) -> Any:
    rate = job.work.learning_rate
    return replaying(SACConfig(), job).training(actor_lr=rate, critic_lr=rate, alpha_lr=rate)


def separate_nets(config: Any, job: Job) -> Any:
    model = DefaultModelConfig(fcnet_hiddens=job.work.hidden_sizes, vf_share_layers=False)
    return config.rl_module(model_config=model)


def replaying(config: Any, job: Job) -> Any:
    work = job.work
    # SAC's critics encode observations and actions apart, and then join them. No further layers is the nearest fit.
    model = DefaultModelConfig(fcnet_hiddens=work.hidden_sizes, fcnet_activation="relu", fusionnet_hiddens=[])
    return config.rl_module(model_config=model).training(
        train_batch_size_per_learner=work.batch_size,
        training_intensity=work.rows_per_env_step,
        num_steps_sampled_before_learning_starts=work.warmup_rows,
        n_step=work.n_step,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": work.capacity},
    )


def equal_work(job: Job) -> Any:
    config = {"ppo": ppo, "appo": appo, "dqn": dqn, "sac": sac}[job.work.plan](job)
    if config.env is None:
        config.environment(job.work.env, env_config={"disable_env_checker": True})
    envs = job.envs // max(1, job.settings.runners)
    config.env_runners(num_envs_per_env_runner=envs, rollout_fragment_length=job.work.fragment_length)
    return config.reporting(min_time_s_per_iteration=0.5, min_sample_timesteps_per_iteration=0)


class LogReturns(gym.Wrapper):
    """Appends each episode's return to a file, so that the last 100 are those of all runners together."""

    def __init__(self, env: gym.Env, file: pathlib.Path) -> None:
        super().__init__(env)
        self._file, self._total = file, 0.0

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self._total += reward
        if terminated or truncated:
            with self._file.open("a") as file:
                file.write(f"{self._total}\n")
            self._total = 0.0
        return result


def tuned_ppo(job: Job, returns: pathlib.Path) -> Any:
    """The settings of RLlib's tuned example for CartPole, with as many runners as suit the machine."""
    name = job.work.env
    register_env("logged", lambda _: LogReturns(gym.make(name, disable_env_checker=True), returns))
    model = DefaultModelConfig(fcnet_hiddens=[32], fcnet_activation="linear", vf_share_layers=True)
    config = PPOConfig().environment("logged").env_runners(num_envs_per_env_runner=16).rl_module(model_config=model)
    return config.training(lr=3e-4, num_epochs=6, vf_loss_coeff=0.01)


def counting(learner_class: Any, file: pathlib.Path, threads: int) -> Any:
    """The learner may have a thread or a process of its own, so it counts rows and updates in a mapped file."""

    class Counting(learner_class):
        def build(self) -> None:
            torch.set_num_threads(threads)
            torch.distributions.Distribution.set_default_validate_args(False)
            self._trained = np.memmap(file, np.int64, "r+")
            super().build()

        def compute_losses(self, *, fwd_out: Any, batch: Any) -> Any:
            rows = batch["default_policy"]
            # Rows that were added only to bootstrap from are masked.
            self._trained += int(rows["loss_mask"].sum()) if "loss_mask" in rows else len(rows["rewards"]), 1
            return super().compute_losses(fwd_out=fwd_out, batch=batch)

    return Counting


def main(job: Job) -> None:
    returns, counts = job.folder / "returns", job.folder / "counts"
    returns.touch()
    trained = np.memmap(counts, np.int64, "w+", shape=2)
    runners, learners = job.settings.runners, getattr(job.settings, "learners", 0)
    if runners or learners or job.work.plan == "appo":
        ray.init(address="local", include_dashboard=False, num_cpus=runners + learners + 1, num_gpus=0)
    config = tuned_ppo(job, returns) if job.start_up else equal_work(job)
    config.env_runners(num_env_runners=runners).environment(disable_env_checking=True).debugging(seed=job.seed)
    config.learners(num_learners=learners, learner_class=counting(config.learner_class, counts, job.threads))
    algorithm = config.build_algo()
    while True:
        env_steps = algorithm.train().get("num_env_steps_sampled_lifetime", 0)
        last = [float(line) for line in returns.read_text().split()[-100:]]
        job.report(env_steps, *trained, statistics.fmean(last) if last else None)


if __name__ == "__main__":
    main(Job())
