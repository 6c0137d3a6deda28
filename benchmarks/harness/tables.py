"""The results as Markdown tables, and their places in a page."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from .field import CONTESTANTS
from .results import Entry, Results

TIMES = "\N{MULTIPLICATION SIGN}"


def sections(everything: Sequence[Results]) -> dict[str, str]:
    """Each table that has results, under the name of its markers."""
    tried = [results for results in everything if results.tried]
    racing = [results for results in tried if results.workload.kind == "start-up"]
    timed = [results for results in tried if results not in racing]
    tables = {
        "throughput": _summary([results for results in timed if results.workload.kind == "training"]),
        "baselines": _baselines(timed),
        **{results.workload.name: _start_up(results) for results in racing},
        "runs": _runs(timed),
        "versions": _versions(tried),
    }
    return {name: table for name, table in tables.items() if table}


def rewrite(page: str, tables: Mapping[str, str]) -> str:
    """Puts each table between `<!-- NAME -->` and `<!-- /NAME -->`, where the page has those."""
    for name, table in tables.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, opened, rest = page.partition(opening)
        _, closed, after = rest.partition(closing)
        if opened and not closed:
            raise ValueError(f"{opening} has no {closing} after it")
        if opened:
            page = f"{before}{opening}\n\n{table}\n\n{closing}{after}"
    return page


def rounded(speed: float) -> str:
    """To three digits, which is more than the noise allows."""
    return f"{float(f'{speed:.3g}'):,.{0 if speed >= 10 else 1}f}"


def times(ratio: float | None) -> str:
    """Rounded down, so that a miss never reads as its target."""
    if ratio is None:
        return ""
    digits = 2 if ratio < 10 else 1
    return f"{math.floor(round(ratio * 10**digits, 6)) / 10**digits:.{digits}f}{TIMES}"


def figure(results: Results, name: str) -> str:
    entry = results.entries[name]
    if entry.median is None:
        return "could not run" if entry.error else "not run"
    return _seconds(entry.median, entry) if results.workload.kind == "start-up" else rounded(entry.median)


def _seconds(seconds: float, entry: Entry) -> str:
    return f"over {entry.cap_s:g} s" if math.isinf(seconds) else f"{seconds:.1f} s"


def _summary(everything: Sequence[Results]) -> str:
    rows = []
    for results in everything:
        peers = [name for name in results.entries if CONTESTANTS[name].role == "peer"]
        peers.sort(key=lambda name: -(results.entries[name].median or 0))
        theirs = "; ".join(f"{CONTESTANTS[name].label} {figure(results, name)}" for name in peers)
        name = f"`{results.workload.name}`"
        rows.append([name, figure(results, "flowrl"), theirs, times(results.lead())])
        if (native := "flowrl-native") in results.tried:
            rows.append([f"{name}, native vector env", figure(results, native), "", times(results.lead(native))])
    return _table(["Workload", "flowrl", "Peers", "To the fastest"], rows)


def _baselines(everything: Sequence[Results]) -> str:
    rows = []
    for results in everything:
        ours = next(iter(results.entries))
        for name in results.medians("reference"):
            theirs = [CONTESTANTS[name].label, figure(results, name)]
            rows.append(
                [f"`{results.workload.name}`", figure(results, ours), *theirs, times(results.ratio(ours, name))]
            )
    return _table(["Workload", "flowrl", "Beside", "Its speed", "Ratio"], rows)


def _start_up(results: Results) -> str:
    rows = []
    for name, entry in results.tried.items():
        seeds = entry.error or ", ".join(_seconds(seconds, entry) for seconds in entry.figures)
        ratio = "" if name == "flowrl" else times(results.ratio("flowrl", name))
        bound = "over " if ratio and entry.median == math.inf else ""
        rows.append([CONTESTANTS[name].label, figure(results, name), seeds, bound + ratio])
    return _table(["", "Median", "Seeds", "To flowrl's time"], rows)


def _runs(everything: Sequence[Results]) -> str:
    rows = []
    for results in everything:
        for name, entry in results.tried.items():
            steps, trained, updates = (
                sum(run[count] for run in entry.runs) for count in ("env_steps", "trained_rows", "updates")
            )
            work = [f"{trained / steps:.3g}", f"{trained / updates:,.0f}"] if steps and updates else ["", ""]
            runs = f"Could not run: {entry.error}" if entry.error else "; ".join(map(rounded, entry.figures))
            chosen = entry.runs[-1]["settings"] if entry.runs else {}
            settings = ", ".join(f"{key}={str(value).lower()}" for key, value in chosen.items())
            rows.append([f"`{results.workload.name}`", CONTESTANTS[name].label, runs, *work, settings])
    return _table(["Workload", "Contestant", "Runs", "Rows trained a step", "Rows an update", "Settings"], rows)


def _versions(everything: Sequence[Results]) -> str:
    machines = {
        "{cores} cores of {processor}, {memory_gb} GB, {system}, Python {python}".format(**results.machine): None
        for results in everything
    }
    packages = {
        ", ".join(f"{package} {version}" for package, version in entry.versions.items()): CONTESTANTS[name].environment
        for results in everything
        for name, entry in results.tried.items()
        if entry.versions
    }
    rows = [["Machine", machine] for machine in machines]
    return _table(["Of", "Versions"], rows + [[f"`{name or 'flowrl'}`", text] for text, name in packages.items()])


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(re.sub(r"([|<])", r"\\\1", cell) for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)]) if rows else ""
