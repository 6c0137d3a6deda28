"""Trains APPO and Ape-X on Pong, and watches memory and the bytes that replay takes for a step.

    python benchmarks/pixels.py [--plans appo apex] [--minutes 5]

It needs the `atari` extra. Each plan has its Atari preset, with a buffer that fills in the first third of the run.
It exits with 1 unless memory is flat, as memory.py defines that, and replay takes under 8,000 bytes a step.
"""

from __future__ import annotations

import argparse
import sys
import time

import psutil
from local_cluster import locate
from memory import SAMPLES, Sample, judge_memory, memory

import flowrl
from flowrl_plans import ApexConfig, APPOConfig, apex, appo

MAX_BYTES_PER_STEP = 8_000


def trial(name: str, arguments: argparse.Namespace) -> bool:
    settings = flowrl.load_preset(f"{name}-atari")
    small = {"capacity": arguments.capacity, "warmup_rows": arguments.capacity // 4}
    plan = appo(APPOConfig(**settings)) if name == "appo" else apex(ApexConfig(**settings | small))
    samples, length_s, stored = list[Sample](), 60 * arguments.minutes, ""
    with flowrl.start(plan) as run:
        groups = [run.resources[key] for key in ("workers", "replay") if key in run.resources]
        names = {locate(group, i)[1]: f"{group.name}[{i}]" for group in groups for i in range(group.count)}
        names[psutil.Process().pid] = "driver"
        next(run)
        began = time.monotonic()
        while (elapsed_s := time.monotonic() - began) < length_s:
            next(run)
            if len(samples) * length_s / SAMPLES <= elapsed_s:
                samples.append(Sample(0.0, memory(names)))
        problems, report = judge_memory(samples, arguments.noise_mb), run.report()
        if name == "apex":
            per_step = groups[1].nbytes() / sum(groups[1].call_all("rows"))
            stored = f", {per_step:,.0f} bytes a step in replay"
            problems += [] if per_step < MAX_BYTES_PER_STEP else ["replay is too large"]
    print(
        f"{name}: {'FAILED, ' + '; '.join(problems) if problems else 'passed'}. {report['env_steps']:,} env steps and "
        f"{report['updates']:,} updates in {report['elapsed_s']:.0f} s, score {report['episode_return_mean']}{stored}",
        flush=True,
    )
    return not problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plans", nargs="+", choices=["appo", "apex"], default=["appo", "apex"])
    parser.add_argument("--minutes", type=float, default=5.0)
    parser.add_argument("--capacity", type=int, default=10_000, help="memory grows until the buffer has filled")
    parser.add_argument("--noise-mb", type=float, default=16.0, help="growth that is let pass: a fragment's size")
    arguments = parser.parse_args()
    passed = [trial(name, arguments) for name in arguments.plans]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
