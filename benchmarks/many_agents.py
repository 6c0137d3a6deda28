"""The multi-agent marks: what is learned, and what a thousand policies cost.

    python benchmarks/many_agents.py [--only two-cartpoles ...] [--seeds 0 1 2]

It needs the `bench` extra, and exits with 1 if a mark is missed. Run `growth` on an idle machine.
"""

from __future__ import annotations

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import psutil
from kill_resume import checkpoints, reports
from local_cluster import locate

import flowrl
from flowrl.learning.saved_policies import SavedPolicies
from flowrl_plans import APPOConfig, PPOConfig, PPODQNConfig, appo, ppo, ppo_dqn

CARTS, SPREAD = "flowrl/TwoCartPoles-v1", "mpe2.simple_spread_v4:parallel_env"
FLOWRL = [sys.executable, "-m", "flowrl"]

Result = tuple[bool, str]


def two_cartpoles(seed: int) -> Result:
    plan = appo(APPOConfig(env=CARTS, seed=seed))
    report = flowrl.train(plan, stop_return=700, stop_env_steps=2_000_000, progress=False).report
    return report["episode_return_mean"] >= 700, _at(report, "episode_return_mean")


def one_of_each(agents: Sequence[Any], rng: np.random.Generator, roster: flowrl.Roster) -> dict[Any, str]:
    return {agents[0]: rng.choice(roster.trainable), agents[1]: roster.frozen[rng.integers(len(roster.frozen))]}


def hundred_policies(seed: int) -> Result:
    """Ten trainable and ninety frozen policies, drawn anew for each episode, through a cache of four."""
    plan = appo(APPOConfig(env=CARTS, policies="separate", policy_cache=4, envs_per_worker=16, seed=seed))
    store = _filled(plan, trainable=10, frozen=90, match=one_of_each)
    returns: dict[str, list[float]] = {name: [] for name in store.roster.trainable}
    batches = 0
    with flowrl.start(plan) as run:
        for result in run:
            batches += 1
            for episode in result.episodes:
                [(_, name, total)] = [seat for seat in episode.seats if seat[1] in returns]
                returns[name] = [*returns[name][-19:], total]
            worst = min(statistics.fmean(own or [0]) for own in returns.values())
            if worst >= 150 or run.report()["env_steps"] > 2_000_000:
                break
        report = run.report()
    text = f"the worst trainable policy has {worst:.0f} at {report['env_steps']:,} env steps"
    return worst >= 150 and report[
        "policy_loads"
    ] <= batches, f"{text}; {report['policy_loads']} loads, {batches} batches"


def first_four(agents: Sequence[Any], rng: np.random.Generator, roster: flowrl.Roster) -> dict[Any, str]:
    return {agent: roster.trainable[rng.integers(4)] for agent in agents}


def growth(seed: int, seconds: float = 10.0) -> Result:
    """The same four policies in use, among 10, 100 and 1,000 trainable ones. Three rounds, in turn."""
    measured: dict[int, list[tuple[float, ...]]] = {10: [], 100: [], 1000: []}
    with flowrl.RayExecutor():
        for count in [*measured] * 3:
            measured[count].append(_speed_and_memory(count, seed, seconds))
    medians = {count: np.median(rows, axis=0) for count, rows in measured.items()}
    lines = [
        f"\n  {count}: {speed:,.0f} steps/s, {held:.0f} cached, driver {driver:.0f} MB, worker {worker:.0f} MB"
        for count, (speed, held, driver, worker) in medians.items()
    ]
    return all(row[0] >= 0.9 * medians[10][0] and row[1] <= 4 for row in medians.values()), "".join(lines)


def _speed_and_memory(count: int, seed: int, seconds: float) -> tuple[float, ...]:
    plan = appo(APPOConfig(env=CARTS, policies="separate", policy_cache=4, seed=seed))
    store = _filled(plan, trainable=count, frozen=0, match=first_four)
    with flowrl.start(plan) as run:
        give_weights(store)
        _run_for(run, 4.0)
        before = run.report()
        _run_for(run, seconds)
        after, workers = run.report(), run.resources["workers"]
        speed = (after["env_steps"] - before["env_steps"]) / (after["elapsed_s"] - before["elapsed_s"])
        held = max(map(len, [store.cached(), *workers.call_all("cached")]))
        memories = [psutil.Process(pid).memory_info() for pid in (None, locate(workers, 0)[1])]
        return speed, held, *[(info.rss - info.shared) / 1e6 for info in memories]


def both_algorithms(seed: int) -> Result:
    with flowrl.start(ppo_dqn(PPODQNConfig(seed=seed))) as run:
        for result in run:
            if result.evaluation is not None:
                report = run.report()
                worst = min(report[f"{name}/eval_return_mean"] for name in ("ppo", "dqn"))
                if worst >= 450 or report["env_steps"] > 500_000:
                    break
    return worst >= 450, _at(report, "ppo/eval_return_mean", "dqn/eval_return_mean")


def simple_spread(seed: int) -> Result:
    """Shared-policy PPO, against the mean of 300 random episodes. It must get a quarter of the way to 0."""
    with tempfile.TemporaryDirectory() as folder:
        config = PPOConfig(env=SPREAD, gamma=0.95, fragment_length=26, envs_per_worker=32, seed=seed)
        flowrl.train(ppo(config), stop_env_steps=150_000, run_dir=folder, progress=False)
        trained, random = (_eval(folder, 300, *flags)["episode_return_mean"] for flags in ([], ["--policy", "random"]))
    return trained >= 0.75 * random, f"{trained:.1f} after 150,000 env steps, and random play {random:.1f}"


def connect_four(seed: int, env_steps: int = 400_000) -> Result:
    """A league that is killed half way, resumed, and then played against random moves and its first snapshots."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*FLOWRL, "train", "league", "--seed", str(seed), "--run-dir", folder, "--resume"]
        command += ["--checkpoint-every-s", "20", "--stop-env-steps", str(env_steps)]
        before = _kill_at(command, folder, env_steps // 2)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        after = _league(folder)
        print(subprocess.check_output([*FLOWRL, "league", folder], text=True))
        first = [name for name in after["ratings"] if name.startswith("main@")][:2]
        wins = {"random": _eval(folder, 400, "--policy", "main", "--opponent", "random")["wins"] / 400}
        for name in first:  # They sample, since greedy players would play just two games over and over.
            wins[name] = _eval(folder, 400, "--policy", "main", "--opponent", name, "--sample")["wins"] / 400
    frozen = [name for name in before["ratings"] if "@" in name]
    whole = all(sum(after["results"]["main"][name]) >= sum(before["results"]["main"].get(name, [])) for name in frozen)
    text = ", ".join(f"{share:.1%} against {name}" for name, share in wins.items())
    passed = wins["random"] >= 0.95 and bool(first) and min(wins.values()) > 0.5 and whole and bool(frozen)
    return passed, f"wins {text}; all {len(frozen)} snapshots {'came' if whole else 'DID NOT come'} back after the kill"


def _kill_at(command: list[str], folder: str, env_steps: int) -> dict[str, Any]:
    run_dir = pathlib.Path(folder)
    driver = subprocess.Popen(command, stdout=subprocess.DEVNULL, text=True)
    try:
        while driver.poll() is None and not (checkpoints(run_dir) and reports(run_dir)[-1]["env_steps"] >= env_steps):
            time.sleep(1)
    finally:
        driver.kill()
        driver.wait()
    return _league(folder)


def _league(folder: str) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([*FLOWRL, "league", folder, "--json"])))


def _eval(folder: str, episodes: int, *flags: str) -> dict[str, Any]:
    command = [*FLOWRL, "eval", folder, "--episodes", str(episodes), "--json", *flags]
    return dict(json.loads(subprocess.check_output(command)))


def _filled(plan: flowrl.Stream[Any], *, trainable: int, frozen: int, match: flowrl.Match) -> Any:
    store: Any = plan.resources["policies"]
    for name in store.roster.trainable:
        store.remove(name)
    for index in range(trainable + frozen):
        store.add(f"p{index}", trainable=index < trainable)
    store.match = match
    return store


def give_weights(store: flowrl.PolicyStore) -> None:
    """Gives each policy weights and an optimizer of its own, since one that was never trained is only a seed."""
    policies = [{**own, "weights": vars(store.weights(own["name"]))} for own in store.get_state()["policies"]]
    store.init_from_saved(SavedPolicies({store.name: {"kind": "PolicyStore", "state": {"policies": policies}}}))


def _run_for(run: Iterator[Any], seconds: float) -> None:
    next(run)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        next(run)


def _at(report: dict[str, Any], *keys: str) -> str:
    return f"{' and '.join(f'{report[key]:.0f}' for key in keys)} at {report['env_steps']:,} env steps"


MARKS = {
    "two-cartpoles": two_cartpoles,
    "hundred-policies": hundred_policies,
    "ppo-dqn": both_algorithms,
    "simple-spread": simple_spread,
    "connect-four": connect_four,
    "growth": growth,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(MARKS), default=list(MARKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments, failed = parser.parse_args(), False
    for name in arguments.only:
        for seed in arguments.seeds:
            passed, text = MARKS[name](seed)
            print(f"{name}, seed {seed}: {'passed' if passed else 'MISSED'}. {text}", flush=True)
            failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
