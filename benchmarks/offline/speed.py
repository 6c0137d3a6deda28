"""Runs flowrl's offline plans and d3rlpy's in turn on equal work, and writes their table in docs/performance.md.

    python benchmarks/offline/speed.py [--only iql] [--rounds 3] [--seconds 8]

It needs Linux, the `bench` extra and an idle machine. d3rlpy is installed on first use, in an environment of its
own. It runs on one thread and on all, and the faster counts.
"""

from __future__ import annotations

import argparse
import json
import os
import pathlib
import signal
import statistics
import sys
import tempfile

import numpy as np

ROOT = pathlib.Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.harness import isolation, tables, trial  # noqa: E402
from benchmarks.harness.environments import CannotRunError, Environments, default_folder, machine  # noqa: E402
from benchmarks.harness.figures import Report, Run, throughput  # noqa: E402
from benchmarks.offline import logs  # noqa: E402

RESULTS = ROOT / "benchmarks" / "results" / "offline-speed.json"
DATASET, WARM_UP_S = "pendulum-mixed", 2.0
SHARED = ("--hidden-sizes", "256", "256", "--batch-size", "256", "--no-normalize-obs", "--report-every-s", "0.2")
PLANS = {"iql": (), "td3-bc": (), "cql": ("--action-samples", "10", "--updates-per-sample", "10")}
_OF_THE_CALLER = ("JAX_", "XLA_", "PJRT_", "OMP_", "MKL_", "OPENBLAS_")


def write_episodes(folder: pathlib.Path) -> None:
    """The same episodes as a Minari dataset, and as d3rlpy's arrays with actions from -1 to 1."""
    import minari

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    episodes = list(minari.load_dataset(logs.write(DATASET)))
    parts = [
        (one.observations[:-1], one.actions / 2, one.rewards, one.terminations, one.truncations) for one in episodes
    ]
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    np.savez(folder / "episodes.npz", **dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True)))


def updates_per_s(command: list[str], run_dir: pathlib.Path, seconds: float) -> float:
    def conclude(reports: list[Report], since_start_s: float) -> Run | None:
        return throughput(reports, 1, WARM_UP_S, seconds)

    variables = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THE_CALLER)}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    command = command if isolation.why_unavailable() else isolation.isolated(command)
    if (
        run := trial.follow(command, variables, run_dir / "metrics.jsonl", conclude, trial.PATIENCE_S + seconds)
    ) is None:
        raise CannotRunError(f"{run_dir.name} had not trained for a whole window in time")
    return round(run["updates"] / run["window_s"], 2)


def contest(plan: str, folder: pathlib.Path, python: str, rounds: int, seconds: float) -> dict[str, list[float]]:
    """Each contestant's runs. The order turns round each time, against drift."""
    threads = {f"d3rlpy, threads={count}": count for count in sorted({1, machine()["cores"]})}
    runs: dict[str, list[float]] = {name: [] for name in ("flowrl", *threads)}
    for seed in range(rounds):
        for name in reversed(runs) if seed % 2 else runs:
            run_dir = folder / f"{plan}-{name}-{seed}"
            if name in threads:
                script = pathlib.Path(__file__).with_name("peer_d3rlpy.py")
                command = [python, script, run_dir, folder / "episodes.npz", plan, threads[name], seed]
            else:
                own = ["--dataset", f"{DATASET}-v0", *SHARED, *PLANS[plan], "--seed", seed, "--run-dir", run_dir]
                command = [sys.executable, "-m", "flowrl", "train", plan, *own]
            runs[name].append(updates_per_s(list(map(str, command)), run_dir, seconds))
            print(f"{plan}, round {seed + 1}: {name}: {runs[name][-1]:g} updates a second", flush=True)
    return runs


def table(results: dict[str, dict[str, list[float]]]) -> str:
    rows = ["| Plan | flowrl | d3rlpy | Ratio |", "|---|---|---|---|"]
    for plan, runs in results.items():
        ours, *theirs = map(statistics.median, runs.values())
        cells = [f"`{plan}`", tables.rounded(ours), tables.rounded(max(theirs)), tables.times(ours / max(theirs))]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contestant (default: 3)")
    parser.add_argument("--seconds", type=float, default=8.0, help="the window that is measured (default: 8)")
    parser.add_argument("--envs", type=pathlib.Path, default=default_folder(), help="for the peer")
    arguments = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the running contestant is ended too.
        signal.signal(number, signal.default_int_handler)
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results = saved["plans"] if saved.get("machine") == machine() else {}
    with tempfile.TemporaryDirectory() as name:
        write_episodes(folder := pathlib.Path(name))
        try:
            python = Environments(arguments.envs).python("d3rlpy")
            for plan in arguments.only:
                results[plan] = contest(plan, folder, python, arguments.rounds, arguments.seconds)
                RESULTS.write_text(json.dumps({"machine": machine(), "plans": results}, indent=1) + "\n")
        except CannotRunError as error:
            sys.exit(f"Could not run: {error}")
    print(text := table(results))
    page = ROOT / "docs" / "performance.md"
    page.write_text(tables.rewrite(page.read_text("utf-8"), {"offline": text}), "utf-8")


if __name__ == "__main__":
    main()
