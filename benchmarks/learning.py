"""Trains each plan on several seeds, and writes the tables and the curves in docs/learning.md.

    python benchmarks/learning.py [--only ppo CartPole-v1] [--missing] [--seeds 0 1 2]

It needs the `bench` extra. Each finished run is kept in benchmarks/results/learning, so the table can be made in
parts. It exits with 1 if a line that it ran does not hold, or if it left one out because a package is missing.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
from typing import Any

ROOT = pathlib.Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.learning_report import write_report  # noqa: E402
from benchmarks.marks import FIRST_SIGNS, MARKS, Mark, Run  # noqa: E402

CURVE_POINTS = 40
RANDOM_EPISODES = 20
RESULTS = ROOT / "benchmarks" / "results" / "learning"


def train(mark: Mark, seed: int) -> Run:
    """Runs `flowrl train` until the mark or its limit."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as datasets:
        environment = {**os.environ, "MINARI_DATASETS_PATH": datasets}
        if mark.logs is not None:
            subprocess.run(
                [sys.executable, ROOT / "benchmarks/offline/logs.py", mark.logs], env=environment, check=True
            )
        command = [sys.executable, "-m", "flowrl", "train", *mark.flags(), "--seed", str(seed), "--run-dir", folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
            try:
                reports = _follow(mark, process, pathlib.Path(folder, "metrics.jsonl"))
            finally:
                process.terminate()
    return summarize(mark, reports)


def summarize(mark: Mark, reports: list[dict[str, Any]]) -> Run:
    """From the lines of metrics.jsonl."""
    scored = [(report["env_steps"], mark.score_in(report)) for report in reports]
    curve = [(steps, round(score, 2)) for steps, score in scored if score is not None]
    return {
        "env_steps": curve[-1][0],
        "score": scored[-1][1],
        "best": max(score for _, score in curve),
        "elapsed_s": round(reports[-1]["elapsed_s"], 1),
        "curve": curve[:: -max(1, len(curve) // CURVE_POINTS)][::-1],
    }


def _follow(mark: Mark, process: subprocess.Popen[bytes], metrics: pathlib.Path) -> list[dict[str, Any]]:
    """A run's reports, up to its end or the first with the mark's rate of success, for which no flag stops it."""
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1 if mark.success_key else None)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        reports = []
        for line in metrics.read_text().split("\n")[:-1] if metrics.exists() else []:
            reports.append(json.loads(line))
            if mark.success_key and (mark.score_in(reports[-1]) or 0) >= mark.score:
                return reports
        if process.returncode is not None:
            return reports


def random_return(env_id: str) -> float:
    """The mean return of uniformly random actions, on Gymnasium's own env."""
    import ale_py
    import gymnasium as gym

    gym.register_envs(ale_py)
    with gym.wrappers.RecordEpisodeStatistics[Any, Any](gym.make(env_id)) as env:
        env.action_space.seed(0)
        for seed in range(RANDOM_EPISODES):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
        return float(statistics.mean(env.return_queue))


def record(mark: Mark, seed: int, results: pathlib.Path = RESULTS) -> None:
    """Trains on one seed, and keeps the run with the line's others."""
    run = train(mark, seed) | ({"random": round(random_return(mark.env), 1)} if mark in FIRST_SIGNS else {})
    runs = _kept(results, mark) | {str(seed): run}
    _file(results, mark).write_text(json.dumps(runs, separators=(",", ":")) + "\n")
    print(f"{mark.key}, seed {seed}: {run['score']:.4g} at {run['env_steps']:,} env steps", flush=True)


def _file(results: pathlib.Path, mark: Mark) -> pathlib.Path:
    return results / (re.sub(r"\W+", "-", mark.key) + ".json")


def _kept(results: pathlib.Path, mark: Mark) -> dict[str, Run]:
    """A line's runs, by seed."""
    file = _file(results, mark)
    return dict(json.loads(file.read_text())) if file.exists() else {}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", help="by default, each line's own")
    parser.add_argument("--only", nargs="+", default=[], help="plans, envs or presets that a line must all match")
    parser.add_argument("--missing", action="store_true", help="run only what has no kept result")
    parser.add_argument("--results", type=pathlib.Path, default=RESULTS)
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    failed, marks = False, (*MARKS, *FIRST_SIGNS)
    for mark in [
        mark for mark in marks if set(arguments.only) <= set(mark.key.replace("--", "").split()) | {mark.plan}
    ]:
        kept = _kept(arguments.results, mark) if arguments.missing else {}
        seeds = [seed for seed in arguments.seeds or mark.seeds if str(seed) not in kept]
        if seeds and mark.needs and importlib.util.find_spec(mark.needs) is None:
            print(f"{mark.key}: left out, because {mark.needs} is not installed", file=sys.stderr)
            failed = True
            continue
        for seed in seeds:
            record(mark, seed, arguments.results)
        failed |= not mark.holds(list(_kept(arguments.results, mark).values()))
    write_report({mark: runs for mark in marks if (runs := _kept(arguments.results, mark))}, ROOT / "docs")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
