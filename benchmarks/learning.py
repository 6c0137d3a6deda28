"""Trains plans with their defaults on several seeds, and says when each reached its mark.

    python benchmarks/learning.py [--seeds 0 1 2] [--only ppo] [-- FLAGS FOR FLOWRL TRAIN]

It prints a Markdown table, and exits with 1 if any run missed its mark.
"""

from __future__ import annotations

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple


class Mark(NamedTuple):
    env: str
    plan: str
    mean_return: float
    within_env_steps: int


MARKS = (
    Mark("CartPole-v1", "ppo", 450, 200_000),
    Mark("CartPole-v1", "dqn", 450, 200_000),
    Mark("CartPole-v1", "appo", 450, 1_000_000),
    Mark("CartPole-v1", "apex", 450, 1_000_000),
    Mark("Pendulum-v1", "ppo", -250, 400_000),
    Mark("Pendulum-v1", "appo", -250, 400_000),
)


def train(mark: Mark, seed: int, flags: list[str]) -> dict[str, Any]:
    """Runs `flowrl train` until the mark or its limit, and returns the last report."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "flowrl", "train", mark.plan, "--env", mark.env, "--seed", str(seed)]
        command += ["--stop-return", str(mark.mean_return), "--stop-env-steps", str(mark.within_env_steps)]
        subprocess.run([*command, "--run-dir", folder, *flags], check=True, stdout=subprocess.DEVNULL)
        report: dict[str, Any] = json.loads(pathlib.Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
        return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", default=[], help="plans or envs that a line must all match")
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()
    print(f"| Env | Plan | Return | Within | {' | '.join(f'Seed {seed}' for seed in arguments.seeds)} |")
    print("|---" * (4 + len(arguments.seeds)) + "|")
    missed = False
    for mark in MARKS:
        if not set(arguments.only) <= {mark.env, mark.plan}:
            continue
        cells = []
        for seed in arguments.seeds:
            report = train(mark, seed, arguments.flags)
            score = report.get("eval_return_mean", report["episode_return_mean"])
            if score is not None and score >= mark.mean_return and report["env_steps"] <= mark.within_env_steps:
                cells.append(f"{report['env_steps']:,} in {report['elapsed_s']:.0f} s")
            else:
                cells.append(f"missed: {score:.0f} at {report['env_steps']:,}")
                missed = True
        print(
            f"| {mark.env} | `{mark.plan}` | {mark.mean_return:g} | {mark.within_env_steps:,} | {' | '.join(cells)} |",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
