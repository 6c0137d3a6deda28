"""The results as a chart, with a panel of bars for each workload."""

from __future__ import annotations

import math
import pathlib
from collections.abc import Sequence
from typing import Any

from .field import CONTESTANTS
from .results import Results
from .tables import figure, times

COLUMNS = 3
COLOURS = {"flowrl": "#1f6feb", "peer": "#8c959f", "reference": "#d8dee4"}
INK, FAINT = "#1f2328", "#59636e"


def draw(everything: Sequence[Results], file: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    tried = [results for results in everything if results.tried]
    rows = [tried[start : start + COLUMNS] for start in range(0, len(tried), COLUMNS)]
    slots = [max(len(results.tried) for results in row) for row in rows]
    chart = Figure(figsize=(4 * len(rows[0]), sum(0.42 * count + 0.75 for count in slots) + 0.4), layout="constrained")
    chart.get_layout_engine().set(w_pad=0.2, h_pad=0.12)
    grid = chart.add_gridspec(len(rows), len(rows[0]), height_ratios=slots)
    for top, row in enumerate(rows):
        for left, results in enumerate(row):
            _panel(chart.add_subplot(grid[top, left]), results, slots[top])
    machines = " or ".join(dict.fromkeys("{cores} cores of {processor}".format(**one.machine) for one in tried))
    note = f"Bars are medians and dots are single runs, on {machines}. Each panel has its own scale."
    chart.supxlabel(note, fontsize=9, color=FAINT)
    chart.savefig(file, dpi=110)


def _panel(axes: Any, results: Results, slots: int) -> None:
    racing = results.workload.kind == "start-up"
    names = [name for role in COLOURS for name in results.medians(role)]
    names += [name for name in results.tried if name not in names]
    longest = 0.0
    for place, name in enumerate(names):
        entry, contestant = results.entries[name], CONTESTANTS[name]
        weight = "bold" if name in ("flowrl", "flowrl-sampler") else "normal"
        style = {"transform": axes.get_yaxis_transform(), "va": "bottom", "fontsize": 9.5, "weight": weight}
        axes.text(0, place - 0.2, contestant.label, color=INK, **style)
        axes.text(1, place - 0.2, figure(results, name), color=INK, ha="right", **style)
        if entry.median is None:
            continue
        median, *runs = (entry.cap_s if math.isinf(value) else value for value in (entry.median, *entry.figures))
        colour = "#9ec5fe" if name == "flowrl-native" else COLOURS[contestant.role]
        axes.barh(place, median, height=0.34, color=colour)
        axes.plot(runs, [place] * len(runs), "o", markersize=2.2, color=INK, alpha=0.6, clip_on=False)
        longest = max(longest, *runs)
    unit = "Shorter is better" if racing else "Env steps a second"
    lead = times(results.lead())
    axes.set_title(results.workload.title, loc="left", fontsize=12, weight="bold", color=INK, pad=19)
    subtitle = f"{unit}; {lead} the fastest peer's speed" if lead else unit
    axes.annotate(subtitle, (0, 1), (0, 5), "axes fraction", "offset points", fontsize=9, color=FAINT)
    axes.set(xlim=(0, longest or 1), ylim=(slots - 0.6, -0.75))
    axes.set_axis_off()
