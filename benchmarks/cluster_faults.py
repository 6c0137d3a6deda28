"""Trains APPO and Ape-X on CartPole on three nodes, and kills a worker, a shard and a whole node meanwhile.

    python benchmarks/cluster_faults.py [--plans appo apex] [--mark 450] [--within-env-steps 1000000]

A plan passes if it reaches the mark after the last kill and within the steps, and is at the mark with all its
replacements at work. Ape-X's shards must also land on the learner's node as far as that has room, and spill
over beyond that. The nodes are processes on this machine's loopback. It exits with 1 on a failure.
"""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

from local_cluster import LocalCluster, at_work, kill_actor, local_cluster, locate

from flowrl.runs.handle import RunHandle, start
from flowrl_plans import ApexConfig, APPOConfig, apex, appo

HEAD, OTHER = {"num_cpus": 1}, {"num_cpus": 2}
"""The learner's node has room for one of Ape-X's two shards."""


def run_until(run: RunHandle[Any], env_steps: int) -> None:
    while run.report()["env_steps"] < env_steps:
        next(run)


def inflict_faults(run: RunHandle[Any], cluster: LocalCluster, every_env_steps: int) -> list[str]:
    """Returns what was killed, and when."""
    workers, replay = run.resources["workers"], run.resources.get("replay")
    nodes = [locate(workers, index)[0] for index in range(workers.count)]
    doomed = next(index for index, node in enumerate(nodes) if node != cluster.head)
    killed = []

    def note(what: str) -> None:
        killed.append(f"{what} at {run.report()['env_steps']:,}")

    run_until(run, every_env_steps)
    kill_actor(workers, (doomed + 1) % workers.count)
    note("a worker")
    if replay is not None:
        run_until(run, 2 * every_env_steps)
        kill_actor(replay, 0)
        note("a shard")
    run_until(run, (len(killed) + 1) * every_env_steps)
    cluster.kill_node(nodes[doomed])
    note("a node")
    return killed


def trial(name: str, cluster: LocalCluster, arguments: argparse.Namespace) -> bool:
    settings = {"address": cluster.address, "seed": arguments.seed}
    plan = appo(APPOConfig(**settings)) if name == "appo" else apex(ApexConfig(**settings))
    problems = []
    with start(plan) as run:
        groups = [run.resources[key] for key in ("workers", "replay") if key in run.resources]
        if name == "apex":
            beside = [locate(groups[1], shard)[0] == cluster.head for shard in range(2)]
            print(f"apex: shards on the learner's node, which has room for one: {beside}", flush=True)
            problems += [] if beside == [True, False] else ["the shards are misplaced"]
        killed = inflict_faults(run, cluster, arguments.kill_every_env_steps)
        print(f"{name}: killed {', '.join(killed)} env steps", flush=True)
        reached_at, deadline = None, time.monotonic() + arguments.timeout_s
        while True:
            next(run)
            report = run.report()
            score = report.get("eval_return_mean", report["episode_return_mean"]) or 0.0
            if score >= arguments.mark:
                reached_at = reached_at or report["env_steps"]
                if report["restarts"] >= len(killed) and all(map(at_work, groups)):
                    break
            if (reached_at or report["env_steps"]) > arguments.within_env_steps or time.monotonic() > deadline:
                problems.append("the steps or the time ran out")
                break
        if name == "apex" and not problems and locate(groups[1], 0)[0] != cluster.head:
            problems.append("the replacement shard is not on the learner's node")
    if reached_at is not None and reached_at > arguments.within_env_steps:
        problems.append("the mark came too late")
    reached = "never reached" if reached_at is None else f"reached at {reached_at:,} env steps"
    print(
        f"{name}: {'FAILED, ' + '; '.join(problems) if problems else 'passed'}. {arguments.mark:g} {reached}; "
        f"return {score:.0f} at {report['env_steps']:,} after {report['restarts']} restarts",
        flush=True,
    )
    return not problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plans", nargs="+", choices=["appo", "apex"], default=["appo", "apex"])
    parser.add_argument("--mark", type=float, default=450.0, help="the mean return to reach")
    parser.add_argument("--within-env-steps", type=int, default=1_000_000)
    parser.add_argument("--kill-every-env-steps", type=int, default=8_000)
    parser.add_argument("--timeout-s", type=float, default=900.0, help="for each plan, after the last kill")
    parser.add_argument("--quick-health-checks", action="store_true", help="find a node dead in 2 s, not Ray's 16")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    passed = []
    with local_cluster([HEAD, OTHER], quick_health_checks=arguments.quick_health_checks) as cluster:
        for name in arguments.plans:
            cluster.add_node(**OTHER)  # Each trial begins with three nodes, and kills one.
            passed.append(trial(name, cluster, arguments))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
