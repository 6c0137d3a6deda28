"""`flowrl plot`."""

from __future__ import annotations

import argparse
import io
import logging
import pathlib
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from flowrl.cli.arguments import Parser, path_argument, write_output
from flowrl.errors import ConfigError, printable, suggest
from flowrl.runs.curves import Curve, PastRun, align, group_runs, label_groups

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

logger = logging.getLogger("flowrl")

FORMATS = (".png", ".svg", ".pdf")
_DASHES: Final = ("-", "--", ":", "-.")
_TITLES = {
    "env_steps": "env steps",
    "elapsed_s": "seconds",
    "episode_return_mean": "mean return in training",
    "eval_return_mean": "mean return in evaluation",
}
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "figure.constrained_layout.w_pad": 0.12,
    "figure.constrained_layout.h_pad": 0.08,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
}


class _Arguments(argparse.Namespace):
    run_dirs: list[pathlib.Path]
    metric: list[str] | None
    x: str | None
    out: pathlib.Path


def run(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="flowrl plot",
        description="Draws the learning curves of runs. Runs that differ only in their seed, their stop conditions or "
        "the saving of checkpoints share a curve: the line is their mean, and the band reaches from the lowest to the "
        "highest. Where only some of those runs have come so far, each is a faint line. Runs that recorded no plan's "
        "name share a curve only if their paths also differ only in the seed, as mine-0 and mine-1 do.",
    )
    parser.add_argument(
        "run_dirs", metavar="RUN_DIR", nargs="+", type=path_argument, help="The folders of the runs to draw."
    )
    parser.add_argument(
        "--metric",
        metavar="NAME",
        action="append",
        help="The metric to draw, which is any key of the reports. Repeat the flag for more panels. For runs on a "
        "dataset that do not evaluate, the loss is drawn unless you name a metric. "
        "Default: eval_return_mean if every run has it, or else episode_return_mean.",
    )
    parser.add_argument(
        "--x",
        metavar="NAME",
        help="The metric for the x axis, such as elapsed_s. Runs on a dataset get updates unless you name one. "
        "Default: env_steps.",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        type=path_argument,
        default="plot.png",
        help="The .png, .svg or .pdf file to write. Default: plot.png.",
    )
    # Python 3.11 loses the `--` before a name such as `-a` when it reads intermixed arguments.
    parse = parser.parse_args if "--" in arguments else parser.parse_intermixed_args
    parse(arguments, given := _Arguments())
    out = given.out
    if out.suffix.lower() not in FORMATS:
        raise ConfigError(f"--out must end in {', '.join(FORMATS[:-1])} or {FORMATS[-1]}, unlike {out}")
    runs = _read({path.resolve(): path for path in given.run_dirs[::-1]}.values())[::-1]
    offline = all("updates_per_s" in one.reports[-1] and not one.reports[-1]["env_steps"] for one in runs)
    x = given.x or ("updates" if offline else "env_steps")
    metrics = list(dict.fromkeys(given.metric or [_default_metric(runs, offline)]))
    _check_names(runs, x, metrics)
    groups = group_runs(runs)
    labels = [
        printable(label) + f" ({len(group)} runs)" * (len(group) > 1)
        for label, group in zip(label_groups(groups), groups, strict=True)
    ]
    picture = _render(groups, labels, x, metrics, out.suffix[1:].lower())
    write_output(out, picture)
    print("\n  ".join([f"Drew {printable(out)}", *labels]))


def _default_metric(runs: Sequence[PastRun], offline: bool) -> str:
    """The first that every run has a value of."""
    names = ("eval_return_mean", *(("critic_loss", "loss") if offline else ("episode_return_mean",)))
    return next((name for name in names if all(len(one.curve("elapsed_s", name)[0]) for one in runs)), names[-1])


def _read(paths: Iterable[pathlib.Path]) -> list[PastRun]:
    """`runs/*` may also match a log, or a run that has only just begun. Those are left out, with a warning."""
    runs, problems = [], []
    for path in paths:
        try:
            runs.append(PastRun.read(path))
        except ConfigError as error:
            if not path.exists():
                raise
            problems.append(error)
    if not runs:
        raise problems[-1]
    for problem in problems:
        logger.warning("left out: %s", problem)
    return runs


def _check_names(runs: Sequence[PastRun], x: str, metrics: Sequence[str]) -> None:
    known = {name for one in runs for report in one.reports for name in report}
    for name in (x, *metrics):
        if name not in known:
            raise ConfigError(f"no run reports {name!r}; {suggest(name, known)}")
    for name in metrics:
        lacking = [one for one in runs if not len(one.curve(x, name)[0])]
        if len(lacking) == len(runs):
            raise ConfigError(f"no run has a value of {name} yet; choose another with --metric")
        for one in lacking:
            logger.warning("%s has no value of %s", one.path, name)


def _render(
    groups: Sequence[Sequence[PastRun]], labels: Sequence[str], x: str, metrics: Sequence[str], kind: str
) -> bytes:
    import matplotlib.style  # It takes a second to load, which an error or --help should not wait for.

    picture = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        _draw(groups, labels, x, metrics).savefig(picture, format=kind, dpi=150)
    return picture.getvalue()


def _draw(groups: Sequence[Sequence[PastRun]], labels: Sequence[str], x: str, metrics: Sequence[str]) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    labels = [textwrap.fill(label, 95, max_lines=4, placeholder=" ...") for label in labels]
    columns = min(len(labels), max(1, 90 // (max(map(len, labels)) + 8)))
    legend_lines = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    figure = Figure(figsize=(8, 1.7 + 2.6 * len(metrics) + 0.22 * legend_lines), layout="constrained")
    panels = figure.subplots(len(metrics), sharex=True, squeeze=False)[:, 0]
    keys = [Line2D([], [], color=f"C{n % 10}", linestyle=_DASHES[n // 10 % 4]) for n in range(len(groups))]
    for axes, metric in zip(panels, metrics, strict=True):
        for group, key in zip(groups, keys, strict=True):
            if curves := [curve for one in group if len((curve := one.curve(x, metric))[0])]:
                _draw_group(axes, curves, color=key.get_color(), linestyle=key.get_linestyle())
        axes.set_ylabel(_title(metric))
    panels[-1].set_xlabel(_title(x))
    if panels[-1].get_xlim()[1] >= 10_000:
        panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    if len(envs := {str(group[0].settings.get("env") or "") for group in groups}) == 1:
        panels[0].set_title(printable(envs.pop()), loc="left", fontweight="bold")
    if any(len(group) > 1 for group in groups):
        panels[0].set_title("line: mean    band: lowest to highest", loc="right", color="0.45", fontsize="small")
    legend = figure.legend(keys, ["-"] * len(keys), loc="outside lower center", ncols=columns, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # Given as a label, one that begins with an underscore would be left out.
    return figure


def _draw_group(axes: Axes, curves: Sequence[Curve], **style: Any) -> None:
    """Where only some of the runs have come, each is drawn faintly by itself: a mean would jump as they drop out."""
    xs, ys = align(curves, fill=300)
    shared = ~np.isnan(ys).any(axis=0)
    beside_gap = np.convolve(~shared, [1, 1, 1])[1:-1] > 0
    for own in ys:
        marker = "." if np.isfinite(own).sum() == 1 else ""
        axes.plot(xs, np.where(beside_gap, own, np.nan), alpha=0.5, linewidth=0.9, marker=marker, **style)
    xs, ys = xs[shared], ys[:, shared]
    axes.plot(xs, ys.mean(axis=0), linewidth=1.8, marker="o" if len(xs) == 1 else "", **style)
    axes.fill_between(xs, ys.min(axis=0), ys.max(axis=0), color=style["color"], alpha=0.15, linewidth=0)


def _title(name: str) -> str:
    return textwrap.fill(printable(_TITLES.get(name, name)), 40)
