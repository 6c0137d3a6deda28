"""Ape-X in RLlib 2.7.2, the last release that has it. The harness runs it with no network but loopback."""

from __future__ import annotations

from typing import Any

import ray
import torch
from job import Job
from ray.rllib.algorithms.apex_dqn import ApexDQNConfig

OBJECT_STORE_BYTES = 10**9


def equal_work(job: Job) -> Any:
    work = job.work
    config = ApexDQNConfig().environment(work.env, disable_env_checking=True).framework("torch").resources(num_gpus=0)
    config.rollouts(
        num_rollout_workers=work.num_workers,
        num_envs_per_worker=work.envs_per_worker,
        rollout_fragment_length=work.fragment_length,
    )
    config.training(
        lr=work.learning_rate,
        # Its dueling heads cannot share the last hidden layer: each has its own.
        model={"fcnet_hiddens": work.hidden_sizes[:-1], "fcnet_activation": "relu"},
        hiddens=work.hidden_sizes[-1:],
        dueling=work.dueling,
        double_q=work.double,
        n_step=work.n_step,
        train_batch_size=work.batch_size,
        training_intensity=work.rows_per_env_step,
        num_steps_sampled_before_learning_starts=work.warmup_rows,
        target_network_update_freq=work.target_every_updates * work.batch_size,
        replay_buffer_config={"capacity": work.capacity},
        timeout_s_sampler_manager=job.settings.wait_s,  # At 0 the driver spins, and starves the learner's thread.
    )
    config.optimizer["num_replay_buffer_shards"] = work.num_shards
    return config.reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=0).debugging(seed=job.seed)


def main(job: Job) -> None:
    cpus = job.work.num_workers + 1
    ray.init(address="local", include_dashboard=False, num_cpus=cpus, object_store_memory=OBJECT_STORE_BYTES)
    torch.set_num_threads(job.threads)
    algorithm = equal_work(job).build()
    while True:
        result = algorithm.train()
        rows = result["num_env_steps_trained"]
        job.report(result["num_env_steps_sampled"], rows, rows // job.work.batch_size)


if __name__ == "__main__":
    main(Job())
