"""Trains SBX's SAC with the settings of the preset `sac-mujoco`, and prints its greedy return.

    PEER_ENVS/sb3/bin/python benchmarks/sbx_learning.py [--env HalfCheetah-v5] [--env-steps 100000] [--seed 0]

It runs in the environment that `make bench` sets up for SB3 and SBX. Its result is a mark in marks.py.
"""

from __future__ import annotations

import argparse

from sbx import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

ENVS, FRAGMENT_LENGTH, EVALUATION_EPISODES = 4, 8, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--env-steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model = SAC(
        "MlpPolicy",
        make_vec_env(options.env, ENVS, options.seed),
        learning_rate=3e-4,
        learning_starts=10_000,
        batch_size=256,
        train_freq=FRAGMENT_LENGTH,
        gradient_steps=ENVS * FRAGMENT_LENGTH,
        policy_kwargs={"net_arch": [256, 256]},
        seed=options.seed,
    )
    model.learn(options.env_steps)
    mean, _ = evaluate_policy(model, make_vec_env(options.env, 1, options.seed + ENVS), EVALUATION_EPISODES)
    print(f"mean return of {EVALUATION_EPISODES} greedy episodes after {model.num_timesteps:,} env steps: {mean:.0f}")


if __name__ == "__main__":
    main()
