"""Steps per second of remote envs: uneven ones in lockstep and asynchronously, and cheap ones that share actors.

    python benchmarks/remote_envs.py [--only uneven | cheap]

uneven: 16 envs whose step times vary from 5 to 50 ms, in two ways: drawn anew for each step, or fixed for each env
and spread evenly. The ideal is what the envs would give if everything but their steps took no time.

cheap: CartPole on the same number of actors, with one env in each and with 16, taking turns.

Exits with 1 unless asynchronous stepping reaches 1.5 times lockstep in both ways, and 16 envs in each actor reach 5
times one.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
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
ENVS_PER_ACTOR, REQUIRED_SHARING_RATIO = 16, 5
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


def uneven(args: argparse.Namespace) -> bool:
    env = EnvFactory(Sleeper, kwargs={"envs": args.envs})
    policy = flowrl.Policy(env, flowrl.ActorCritic)
    results = {}
    for asynchronous in (False, True):
        remote = RemoteEnvs(asynchronous=asynchronous, min_batch=args.min_batch if asynchronous else 1)
        with flowrl.RolloutWorkers(env, policy, envs_per_worker=args.envs, remote_envs=remote) as workers:
            for per_env in (False, True):
                workers.set_env_params(per_env=per_env)
                results[per_env, asynchronous] = measure(workers, args.seconds or 15.0)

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
    return worst >= REQUIRED_RATIO


def cheap(args: argparse.Namespace) -> bool:
    policy = flowrl.Policy("CartPole-v1", flowrl.ActorCritic)
    print("| Stepping | Actors | Steps/s, 1 env in each | 16 in each | Ratio |")
    print("|---|---|---|---|---|")
    ratios = []
    for asynchronous in (False, True):
        with contextlib.ExitStack() as running:
            groups = []
            for each in (1, ENVS_PER_ACTOR):
                remote = RemoteEnvs(asynchronous=asynchronous, envs_per_actor=each)
                workers = flowrl.RolloutWorkers(
                    "CartPole-v1", policy, envs_per_worker=args.actors * each, remote_envs=remote
                )
                groups.append(running.enter_context(workers))
            rounds = [[measure(workers, args.seconds or 3.0)[0] for workers in groups] for _ in range(args.rounds)]
        one, many = map(statistics.median, zip(*rounds, strict=True))
        ratios.append(many / one)
        stepping = "asynchronous" if asynchronous else "lockstep"
        print(f"| {stepping} | {args.actors} | {one:,.0f} | {many:,.0f} | {many / one:.1f} |")
    print(f"\n16 envs in each actor give at least {min(ratios):.1f} times one; {REQUIRED_SHARING_RATIO} is required.")
    return min(ratios) >= REQUIRED_SHARING_RATIO


def main() -> int:
    parts = {"uneven": uneven, "cheap": cheap}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="which parts to run")
    parser.add_argument("--seconds", type=float, help="the length of a measurement: by default 15, and 3 for cheap")
    parser.add_argument("--envs", type=int, default=16, help="uneven: how many remote envs")
    parser.add_argument("--min-batch", type=int, default=1, help="uneven: ready envs for each asynchronous policy call")
    parser.add_argument("--actors", type=int, default=2, help="cheap: how many actors")
    parser.add_argument("--rounds", type=int, default=3, help="cheap: the figures are medians of this many turns")
    args = parser.parse_args()
    with flowrl.RayExecutor():
        met = [parts[name](args) for name in args.only]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
