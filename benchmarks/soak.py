"""Runs Ape-X on CartPole for a long time, kills a worker again and again, and watches memory.

    python benchmarks/soak.py [--minutes 20] [--kill-every-s 30]

It passes if every kill led to one restart, an evaluation in the last third reached the mark, and memory was flat,
as memory.py defines that. Worker 0 is spared, so that a worker's memory is watched for the whole run. It exits
with 1 on a failure.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import sys
import time
from typing import Any

import psutil
from local_cluster import at_work, kill_actor, locate
from memory import SAMPLES, Sample, judge_memory, memory

from flowrl.runs.handle import start
from flowrl_plans import ApexConfig, apex


def soak(arguments: argparse.Namespace) -> tuple[list[Sample], int, dict[str, Any]]:
    """Returns the samples, the number of kills and the last report."""
    length_s, samples, kills = 60 * arguments.minutes, list[Sample](), 0
    config = ApexConfig(num_workers=arguments.num_workers, capacity=arguments.capacity, seed=arguments.seed)
    with start(apex(config)) as run:
        workers, replay = run.resources["workers"], run.resources["replay"]
        names = {psutil.Process().pid: "driver", locate(workers, 0)[1]: "workers[0]"}
        names |= {locate(replay, shard)[1]: f"replay[{shard}]" for shard in range(replay.count)}
        next(run)
        began = time.monotonic()
        while (elapsed_s := time.monotonic() - began) < length_s or workers.restarts < kills or not at_work(workers):
            next(run)
            if (kills + 1) * arguments.kill_every_s <= elapsed_s < length_s and (
                workers.restarts == kills and at_work(workers)
            ):
                kill_actor(workers, 1 + kills % (workers.count - 1))
                kills += 1
            if len(samples) * length_s / SAMPLES <= elapsed_s and len(samples) < SAMPLES:
                report = run.report()
                samples.append(Sample(report["eval_return_mean"] or 0.0, memory(names)))
        return samples, kills, run.report()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20.0)
    parser.add_argument("--kill-every-s", type=float, default=30.0, help="a kill waits for the last replacement")
    parser.add_argument("--mark", type=float, default=450.0, help="the evaluation return to reach in the last third")
    parser.add_argument("--noise-mb", type=float, default=4.0, help="growth that is let pass; short runs need more")
    parser.add_argument("--num-workers", type=int, default=2)
    parser.add_argument("--capacity", type=int, default=200_000, help="memory grows until the buffer has filled")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.num_workers < 2 or arguments.minutes <= 0 or arguments.kill_every_s <= 0:
        parser.error("it needs at least 2 workers, and times above 0")
    logging.getLogger("flowrl").setLevel(logging.ERROR)  # The restarts are counted instead.
    samples, kills, report = soak(arguments)
    problems = judge_memory(samples, arguments.noise_mb)
    scores = [sample.score for sample in samples[2 * len(samples) // 3 :]]
    if max(scores) < arguments.mark:
        problems.append(f"no evaluation in the last third reached {arguments.mark:g}")
    if not kills or report["restarts"] != kills:
        problems.append("the restarts do not match the kills" if kills else "it ended before the first kill")
    print(
        f"soak: {'FAILED, ' + '; '.join(problems) if problems else 'passed'}. {report['elapsed_s'] / 60:.1f} minutes, "
        f"{kills} kills, {report['restarts']} restarts, {report['env_steps']:,} env steps, {report['updates']:,} "
        f"updates; evaluation return in the last third: mean {statistics.fmean(scores):.0f}, best {max(scores):.0f}"
    )
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
