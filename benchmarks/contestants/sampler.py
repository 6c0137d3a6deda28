"""On one core: one flowrl worker's sampling with no learner, or the same Atari envs on random actions."""

from __future__ import annotations

import itertools
import os
import sys

import numpy as np
from atari import game_options
from job import Job


def emulator(job: Job) -> None:
    from ale_py.vector_env import AtariVectorEnv

    count, rng = job.work.envs_per_worker, np.random.default_rng(job.seed)
    envs = AtariVectorEnv(num_envs=count, **game_options(job.work.env))
    envs.reset(seed=job.seed)
    for steps in itertools.count(count, count):
        envs.step(rng.integers(envs.single_action_space.n, size=count))
        job.report(steps, 0, 0)


def sampler(job: Job) -> None:
    import flowrl
    from flowrl_plans import APPOConfig
    from flowrl_plans.on_policy import make_actor_critic

    fields = ("env", "envs_per_worker", "hidden_sizes", "clip_rewards", "normalize_obs", "normalize_rewards")
    config = APPOConfig(num_workers=0, seed=job.seed, **{name: getattr(job.work, name) for name in fields})
    workers = config.make_workers(make_actor_critic(config, None))
    plan = flowrl.ParallelRollouts(workers, fragment_length=job.work.fragment_length) | flowrl.SyncGather()
    with flowrl.start(plan) as run:
        for steps in itertools.accumulate(batch.env_steps for batch in run):
            job.report(steps, 0, 0)


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    {"emulator": emulator, "flowrl": sampler}[sys.argv[2]](Job())
