"""Trains the offline plans on scripted datasets, and writes their table in docs/learning.md.

    python benchmarks/offline/learning.py [--only iql pendulum-mixed] [--missing] [--seeds 0 1 2]

It needs the `offline` extra. Each finished run is kept in benchmarks/results/learning, so the table can be made in
parts. It exits with 1 if a line that it ran does not hold.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import pathlib
import statistics
import sys
import tempfile
import typing
from typing import Any, NamedTuple

ROOT = pathlib.Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.harness.tables import rewrite  # noqa: E402
from benchmarks.offline import logs  # noqa: E402

RESULTS = ROOT / "benchmarks" / "results" / "learning"
SEEDS = (0, 1, 2)

Run = dict[str, Any]
"""`updates` at the end, and `curve`: the updates and the mean return of each evaluation."""


class Line(NamedTuple):
    """One line of the table. The plan has its defaults.

    Attributes:
        score: The mean return to reach. A line without one is its dataset's baseline, and uses all its updates.
        times_baseline: The return must also be this many times the mean of all the baseline's evaluations.
    """

    dataset: str
    plan: str
    score: float | None
    within_updates: int
    times_baseline: float | None = None

    @property
    def key(self) -> str:
        return f"{self.dataset}-{self.plan}"

    @property
    def baseline(self) -> Line:
        return next(line for line in LINES if line.dataset == self.dataset and line.score is None)

    def mark(self, baseline_runs: list[Run]) -> float | None:
        if self.times_baseline is None or self.score is None:
            return self.score
        return max(self.score, self.times_baseline * statistics.mean(map(mean_return, baseline_runs)))


LINES = (
    Line("cartpole-expert", "bc", 450, 20_000),
    Line("cartpole-mixed", "bc", None, 10_000),
    Line("cartpole-mixed", "marwil", 0, 50_000, times_baseline=3),
    *(Line("cartpole-mixed", plan, 400, 50_000) for plan in ("iql", "cql")),
    Line("pendulum-mixed", "bc", None, 10_000),
    *(Line("pendulum-mixed", plan, -250, 50_000, times_baseline=1) for plan in ("iql", "td3-bc")),
    Line("pendulum-mixed", "cql", -400, 50_000),
)


def mean_return(run: Run) -> float:
    return statistics.mean(score for _, score in run["curve"])


def reached(run: Run, mark: float | None) -> bool:
    return mark is None or run["curve"][-1][1] >= mark


def train(line: Line, seed: int, mark: float | None) -> Run:
    """Trains until the mark or the line's limit. The dataset must be under MINARI_DATASETS_PATH."""
    import flowrl
    import flowrl_plans

    function, curve = getattr(flowrl_plans, line.plan.replace("-", "_")), []
    config = typing.get_type_hints(function)["config"](
        dataset=f"{line.dataset}-v0", env=logs.LOGS[line.dataset][0], seed=seed
    )

    def note(result: flowrl.TrainResult) -> None:
        if result.evaluation is not None:
            curve.append(
                (result.updates, round(statistics.mean(e.total_reward for e in result.evaluation.episodes), 1))
            )

    plan = function(config) | flowrl.Tap(note)
    outcome = flowrl.train(plan, stop_return=mark, stop_updates=line.within_updates, progress=False)
    return {"updates": outcome.report["updates"], "curve": curve}


def kept(line: Line) -> dict[str, Run]:
    """A line's runs, by seed."""
    file = RESULTS / f"{line.key}.json"
    return dict(json.loads(file.read_text())) if file.exists() else {}


def kept_mark(line: Line) -> float | None:
    return line.mark([] if line.times_baseline is None else list(kept(line.baseline).values()))


def table() -> str:
    lines = {line: runs for line in LINES if (runs := kept(line))}
    seeds = sorted({seed for runs in lines.values() for seed in runs}, key=int)
    header = ["Dataset", "Plan", "Mark", "Within", *[f"Seed {seed}" for seed in seeds], "Holds"]
    rows = [header, ["---"] * len(header)]
    for line, runs in lines.items():
        mark = kept_mark(line)
        cells = [_cell(runs[seed], mark) if seed in runs else "" for seed in seeds]
        verdict = "" if mark is None else "yes" if all(reached(run, mark) for run in runs.values()) else "**no**"
        wanted = "baseline" if mark is None else f"{mark:.0f}"
        rows.append([f"`{line.dataset}`", f"`{line.plan}`", wanted, f"{line.within_updates:,}", *cells, verdict])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(run: Run, mark: float | None) -> str:
    if mark is None:
        return f"return {mean_return(run):.0f}"
    return f"{run['updates']:,}" if reached(run, mark) else f"best return {max(s for _, s in run['curve']):.0f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--only", nargs="+", default=[], help="plans or datasets that a line must all match")
    parser.add_argument("--missing", action="store_true", help="run only what has no kept result")
    arguments, failed, write = parser.parse_args(), False, functools.cache(logs.write)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        for line in [line for line in LINES if set(arguments.only) <= {line.dataset, line.plan}]:
            mark = kept_mark(line)
            for seed in arguments.seeds:
                if not (arguments.missing and str(seed) in kept(line)):
                    write(line.dataset)
                    runs = kept(line) | {str(seed): (run := train(line, seed, mark))}
                    (RESULTS / f"{line.key}.json").write_text(json.dumps(runs, separators=(",", ":")) + "\n")
                    print(f"{line.key}, seed {seed}: {_cell(run, mark)}", flush=True)
            failed |= not all(reached(run, mark) for run in kept(line).values())
    page = ROOT / "docs" / "learning.md"
    page.write_text(rewrite(page.read_text(), {"datasets": table()}))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
