"""Trains each plan on several seeds, and writes the table and the curves in docs/learning.md.

    python benchmarks/learning.py [--only ppo CartPole-v1] [--missing] [--seeds 0 1 2]

It needs the `bench` extra. Each finished run is kept in benchmarks/results/learning, so the table can be made in
parts. It exits with 1 if a line that it ran does not hold.
"""

from __future__ import annotations

import argparse
import json
import pathlib
import re
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.learning_report import write_report  # noqa: E402
from benchmarks.marks import MARKS, Mark, Run  # noqa: E402

CURVE_POINTS = 40


def train(mark: Mark, seed: int) -> Run:
    """Runs `flowrl train` until the mark or its limit."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "flowrl", "train", *mark.flags(), "--seed", str(seed), "--run-dir", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        reports = [json.loads(line) for line in pathlib.Path(folder, "metrics.jsonl").read_text().splitlines()]
    scored = [
        (report["env_steps"], report.get("eval_return_mean", report["episode_return_mean"])) for report in reports
    ]
    curve = [(steps, round(score, 2)) for steps, score in scored if score is not None]
    return {
        "env_steps": curve[-1][0],
        "score": scored[-1][1],
        "best": max(score for _, score in curve),
        "elapsed_s": round(reports[-1]["elapsed_s"], 1),
        "curve": curve[:: -max(1, len(curve) // CURVE_POINTS)][::-1],
    }


def _file(results: pathlib.Path, mark: Mark) -> pathlib.Path:
    return results / (re.sub(r"\W+", "-", mark.key) + ".json")


def _kept(results: pathlib.Path, mark: Mark) -> dict[str, Run]:
    """A line's runs, by seed."""
    file = _file(results, mark)
    return dict(json.loads(file.read_text())) if file.exists() else {}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", default=[], help="plans or envs that a line must all match")
    parser.add_argument("--missing", action="store_true", help="run only what has no kept result")
    parser.add_argument("--results", type=pathlib.Path, default=ROOT / "benchmarks" / "results" / "learning")
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    failed = False
    for mark in [mark for mark in MARKS if set(arguments.only) <= {mark.env, mark.plan}]:
        runs = _kept(arguments.results, mark)
        for seed in [seed for seed in arguments.seeds if not (arguments.missing and str(seed) in runs)]:
            run = runs[str(seed)] = train(mark, seed)
            _file(arguments.results, mark).write_text(json.dumps(runs, separators=(",", ":")) + "\n")
            print(f"{mark.key}, seed {seed}: {run['score']:.0f} at {run['env_steps']:,} env steps", flush=True)
        failed |= not mark.holds(list(runs.values()))
    write_report({mark: runs for mark in MARKS if (runs := _kept(arguments.results, mark))}, ROOT / "docs")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
