"""Shows a run's reports: as a live panel on a terminal, and as plain lines anywhere else."""

from __future__ import annotations

import contextlib
import errno
import math
import os
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from flowrl.runs.reports import Report

PLAIN_EVERY_S = 5.0
CURVE_WIDTH = 48
MOST_FIGURES = 48
"""A large league has more than fit on a screen. The reports have them all."""
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-=*#"
_HEADLINE = {
    "env_steps": "env steps",
    "env_steps_per_s": "steps/s",
    "updates": "updates",
    "episodes": "episodes",
    "episode_return_mean": "return",
    "eval_return_mean": "eval return",
}
_LEFT_OUT = ("elapsed_s", "episode_return", "eval_return")


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[Report], None]]:
    """Gives a function that shows one report. The last one stays on the screen."""
    console = Console(highlight=False)
    if not console.is_terminal or console.is_dumb_terminal:
        with contextlib.closing(_PlainLines()) as lines:
            yield lines.show
        return
    returns: list[float] = []
    live, bars = Live(console=console, auto_refresh=False), _ASCII_BARS if console.options.ascii_only else _BARS

    def show(report: Report) -> None:
        if (value := report.get("eval_return_mean", report["episode_return_mean"])) is not None:
            returns.append(value)
        with _despite_lost_output():
            live.update(_panel(report, returns, bars), refresh=True)

    with _despite_lost_output():
        live.start()
    try:
        yield show
    finally:
        with _despite_lost_output():
            live.stop()


def announce_start() -> None:
    """Starting actors takes seconds, in which a terminal would otherwise look stuck."""
    if Console().is_terminal:
        say("Starting...")


def say(line: str) -> None:
    """Prints a line, if that can still be done."""
    with _despite_lost_output():
        print(line, flush=True)


@contextlib.contextmanager
def _despite_lost_output() -> Iterator[None]:
    """A run must outlive its display. Ctrl-C also ends the `tee` that it writes to, and a log's disk can fill up."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            return
        # The reader is gone for good, so later writes, and Python's own flush at exit, would fail as well.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            for descriptor in [number for number in (1, 2) if os.path.sameopenfile(number, 1)]:
                os.dup2(nowhere.fileno(), descriptor)


def headline(report: Report) -> str:
    """A report's main figures on one line."""
    figures = (f"{label} {_number(report[name])}" for name, label in _HEADLINE.items() if name in report)
    return "  ".join([_clock(report["elapsed_s"]), *figures])


class _PlainLines:
    def __init__(self) -> None:
        self._shown_at = -math.inf
        self._unshown: Report | None = None

    def show(self, report: Report) -> None:
        self._unshown = report
        if report["elapsed_s"] - self._shown_at >= PLAIN_EVERY_S:
            self._shown_at = report["elapsed_s"]
            self.close()

    def close(self) -> None:
        if self._unshown is not None:
            say(headline(self._unshown))
            self._unshown = None


def _panel(report: Report, returns: Sequence[float], bars: str) -> Panel:
    top = Table(box=None, padding=(0, 3, 0, 0), header_style="dim")
    shown = [name for name in _HEADLINE if name in report]
    for name in shown:
        top.add_column(_HEADLINE[name], justify="right", style="bold")
    top.add_row(*(_number(report[name]) for name in shown))
    rest = Table.grid(padding=(0, 2))
    for justify, style in (("left", "dim"), ("right", ""), ("left", "dim"), ("right", "")):
        rest.add_column(justify=justify, style=style)  # type: ignore[arg-type]
    others = [(name, value) for name, value in report.items() if name not in shown and not name.startswith(_LEFT_OUT)]
    cells = [Text(text) for name, value in others[:MOST_FIGURES] for text in (name, _number(value))]
    for start in range(0, len(cells), 4):
        rest.add_row(*cells[start : start + 4])
    title = f"flowrl  {_clock(report['elapsed_s'])}"
    awaited = "evaluation" if "eval_return_mean" in report else "episode"
    curve = _curve(returns, bars) if returns else Text(f"no {awaited} has ended yet", style="dim")
    return Panel.fit(Group(top, "", curve, "", rest), title=title, title_align="left", border_style="dim")


def _curve(returns: Sequence[float], bars: str) -> Text:
    stride = -(-len(returns) // CURVE_WIDTH)
    points = returns[::-stride][::-1]
    low, high = min(points), max(points)
    drawn = "".join(bars[int((point - low) / (high - low or 1) * (len(bars) - 1))] for point in points)
    return Text.assemble((drawn, "cyan"), (f"  {_number(low)} to {_number(high)}", "dim"))


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
