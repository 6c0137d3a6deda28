"""Turns the runs of learning.py into the tables in docs/learning.md, and its curves."""

from __future__ import annotations

import pathlib
import statistics
import textwrap
from collections.abc import Mapping

from benchmarks.harness.tables import rewrite
from benchmarks.marks import FIRST_SIGNS, Mark, Run

Results = Mapping[Mark, Mapping[str, Run]]

COLUMNS = 5


def write_report(results: Results, docs: pathlib.Path) -> None:
    page = docs / "learning.md"
    signs = {mark: runs for mark, runs in results.items() if mark in FIRST_SIGNS}
    marks = {mark: runs for mark, runs in results.items() if mark not in signs}
    page.write_text(rewrite(page.read_text(), {"marks": table(marks), "first signs": table_of_first_signs(signs)}))
    draw(results, docs / "learning.png")


def table(results: Results) -> str:
    seeds = sorted({seed for runs in results.values() for seed in runs}, key=int)
    header = ["Env", "Plan", "Settings", "Mark", "Within", *[f"Seed {seed}" for seed in seeds], "Holds"]
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for mark, runs in results.items():
        settings = ", ".join(f"`{part}`" for part in (mark.preset, mark.settings) if part) or "defaults"
        wanted = f"{'success ' * bool(mark.success_key)}{'under ' * mark.must_fail}{mark.score:g}"
        wanted += f" ± {mark.deviation}" if mark.deviation else ""
        verdict = _verdict(mark, runs)
        if mark.deviation:
            verdict += f": mean {statistics.mean(run['score'] for run in runs.values()):.0f}"
        if len(runs) < len(mark.seeds):
            verdict += f", on {len(runs)} of {len(mark.seeds)} seeds"
        cells = [_cell(mark, runs[seed]) if seed in runs else "" for seed in seeds]
        row = [_name(mark), f"`{mark.plan}`", settings, wanted, f"{mark.within_env_steps:,}"]
        lines.append(f"| {' | '.join([*row, *cells, verdict])} |")
    return "\n".join(lines)


def table_of_first_signs(results: Results) -> str:
    lines = ["| Preset | Env | Random play | Mark | Last return | After env steps | Holds |", "|---" * 7 + "|"]
    for mark, runs in results.items():
        for run in runs.values():
            figures = f"{run['random']:z,.0f} | {mark.score:,} | {run['score']:z,.0f} | {run['env_steps']:,}"
            lines.append(f"| `{mark.preset}` | {mark.env} | {figures} | {_verdict(mark, runs)} |")
    return "\n".join(lines)


def _name(mark: Mark) -> str:
    """The env, without the module to import or flowrl's own prefix."""
    return mark.env.rpartition(":")[2].removeprefix("flowrl/")


def _verdict(mark: Mark, runs: Mapping[str, Run]) -> str:
    return "yes" if mark.holds(list(runs.values())) else "**no**"


def _cell(mark: Mark, run: Run) -> str:
    if mark.deviation:
        return f"return {run['score']:.0f}"
    if mark.reached(run):
        return f"{run['env_steps']:,}"
    return f"best success {run['best']:g}" if mark.success_key else f"best return {run['best']:z.1f}"


def draw(results: Results, file: pathlib.Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    rows = -(-len(results) // COLUMNS)
    figure = Figure(figsize=(2.8 * COLUMNS, 2.1 * rows), layout="constrained")
    for index, (mark, runs) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(rows, COLUMNS, index)
        for run in runs.values():
            axes.plot(*zip(*run["curve"], strict=True), linewidth=1.2, marker="o", markersize=3, markevery=[-1])
        axes.axhline(mark.score, color="black", linestyle="--", linewidth=0.8)
        if mark.deviation:
            axes.axhspan(mark.score - mark.deviation, mark.score + mark.deviation, color="0.9")
        settings = "" if mark in FIRST_SIGNS else mark.settings
        plan = textwrap.shorten(f"{mark.preset or mark.plan} {settings}", 40, placeholder=" …")
        axes.set_title(f"{_name(mark)}\n{plan}", fontsize=9)
        axes.set_xlim(left=0)
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("env steps", fontsize=10)
    figure.supylabel("mean return, or share of successes", fontsize=10)
    figure.savefig(file, dpi=90)
