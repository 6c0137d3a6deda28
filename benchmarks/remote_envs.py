"""Steps per second of 16 remote envs whose step times vary from 5 to 50 ms, in lockstep and asynchronously.

    python benchmarks/remote_envs.py

The times vary in two ways: drawn anew for each step, or fixed for each env and spread evenly. The ideal is what
the envs would give if everything but their steps took no time. Exits with 1 unless asynchronous stepping reaches
1.5 times lockstep in both.
"""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np

import flowrl
from flowrl.envs.factory import EnvFactory
from flowrl.envs.remote.actors import RemoteEnvs

FASTEST_S, SLOWEST_S = 0.005, 0.050
REQUIRED_RATIO = 1.5
FRAGMENT_LENGTH = 32


class Sleeper(gym.Env[Any, Any]):
    """One endless episode, whose steps take time but no CPU, like those of a simulator on another machine."""

    observation_space = gym.spaces.Box(-1, 1, (4,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, envs: int) -> None:
        self.per_env = False
        self._times = np.linspace(FASTEST_S, SLOWEST_S, envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._own_s = self._times[(seed or 0) % len(self._times)]  # A worker's envs have consecutive seeds.
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(self._own_s if self.per_env else self.np_random.uniform(FASTEST_S, SLOWEST_S))
        return np.zeros(4, np.float32), 0.0, False, False, {}


def ideal(envs: int, *, asynchronous: bool, per_env: bool) -> float:
    """Steps per second. Lockstep waits for the slowest of n, which for uniform draws is n / (n + 1) of the way up."""
    if per_env:
        times = np.linspace(FASTEST_S, SLOWEST_S, envs)
        return float((1 / times).sum() if asynchronous else envs / times.max())
    share = 1 / 2 if asynchronous else envs / (envs + 1)
    return envs / (FASTEST_S + share * (SLOWEST_S - FASTEST_S))


def measure(workers: flowrl.RolloutWorkers, seconds: float) -> tuple[float, float]:
    """Steps per second, and the share of rows that are filler. The first fragment is not timed."""
    started, steps, rows = None, 0, 0
    for batch in flowrl.ParallelRollouts(workers, fragment_length=FRAGMENT_LENGTH) | flowrl.SyncGather():
        if started is None:
            started = time.perf_counter()
            continue
        steps, rows = steps + batch.env_steps, rows + batch.rows
        if (elapsed := time.perf_counter() - started) >= seconds:
            return steps / elapsed, 1 - steps / rows
    raise AssertionError("rollouts never end")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--envs", type=int, default=16, help="how many remote envs")
    parser.add_argument("--seconds", type=float, default=15.0, help="the length of each of the four measurements")
    parser.add_argument("--min-batch", type=int, default=1, help="ready envs for each asynchronous policy call")
    args = parser.parse_args()

    env = EnvFactory(Sleeper, kwargs={"envs": args.envs})
    policy = flowrl.Policy(env, flowrl.ActorCritic)
    results = {}
    with flowrl.RayExecutor():
        for asynchronous in (False, True):
            remote = RemoteEnvs(asynchronous=asynchronous, min_batch=args.min_batch if asynchronous else 1)
            with flowrl.RolloutWorkers(env, policy, envs_per_worker=args.envs, remote_envs=remote) as workers:
                for per_env in (False, True):
                    workers.set_env_params(per_env=per_env)
                    results[per_env, asynchronous] = measure(workers, args.seconds)

    print("| Step times | Stepping | Steps/s | Ideal | Of ideal | Filler | Against lockstep |")
    print("|---|---|---|---|---|---|---|")
    for (per_env, asynchronous), (rate, filler) in sorted(results.items()):
        best = ideal(args.envs, asynchronous=asynchronous, per_env=per_env)
        print(
            f"| {'fixed for each env' if per_env else 'drawn for each step'} "
            f"| {'asynchronous' if asynchronous else 'lockstep'} | {rate:.0f} | {best:.0f} | {rate / best:.0%} "
            f"| {filler:.0%} | {rate / results[per_env, False][0]:.2f} |"
        )
    worst = min(results[per_env, True][0] / results[per_env, False][0] for per_env in (False, True))
    print(f"\nAsynchronous stepping gives at least {worst:.2f} times lockstep; {REQUIRED_RATIO} is required.")
    return 0 if worst >= REQUIRED_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
