"""Shows a run's reports: as a live panel on a terminal, and as plain lines anywhere else."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import textwrap
from collections.abc import Callable, Iterator, Sequence

from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from flowrl.errors import printable
from flowrl.runs.reporting.reports import Report

PLAIN_EVERY_S = 5.0
MOST_WIDTH = 106
MOST_ROWS = 16
"""A large league has more figures than fit on a screen. The reports have them all."""
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-=*#"
_HEADLINE = {
    "env_steps": "env steps",
    "env_steps_per_s": "steps/s",
    "updates": "updates",
    "episodes": "episodes",
    "episode_return_mean": "return",
    "eval_return_mean": "eval return",
}
_OFFLINE_HEADLINE = {
    "updates": "updates",
    "updates_per_s": "updates/s",
    "loss": "loss",
    "critic_loss": "critic loss",
    "eval_return_mean": "eval return",
}
_OF_TRAINING_ENVS = ("env_steps", "episode")
_NUMBER_WIDTH = 11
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
            live.update(_panel(report, returns, bars, console), refresh=True)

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
    """Prints a line, if that can still be done. On a terminal, it is broken between words."""
    line, console = printable(line), Console()
    if console.is_terminal:
        line = textwrap.fill(line, console.width, break_long_words=False, break_on_hyphens=False)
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
    figures = (f"{label} {_number(report[name])}" for name, label in _headline_of(report).items())
    return "  ".join([_clock(report["elapsed_s"]), *figures])


def _is_offline(report: Report) -> bool:
    return "updates_per_s" in report and not report["env_steps"]


def _headline_of(report: Report) -> dict[str, str]:
    labels = _OFFLINE_HEADLINE if _is_offline(report) else _HEADLINE
    return {name: label for name, label in labels.items() if name in report}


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


def _panel(report: Report, returns: Sequence[float], bars: str, console: Console) -> Panel:
    width = min(console.width, MOST_WIDTH) - 4  # Inside the border and its padding.
    shown, offline = _headline_of(report), _is_offline(report)
    tiles = [Text.assemble((shown[name], "dim"), "\n", (_number(report[name]), "bold")) for name in shown]
    top = Columns(tiles, padding=(0, 3))
    awaited = "evaluation" if "eval_return_mean" in report else "episode"
    curve = _curve(returns, bars, width) if returns else Text(f"no {awaited} has ended yet", style="dim")
    if offline and "eval_return_mean" not in report:
        curve = Text("the run does not evaluate on an env, so it has no returns", style="dim")
    left_out = (*_LEFT_OUT, *_OF_TRAINING_ENVS) if offline else _LEFT_OUT
    others = {name: value for name, value in report.items() if name not in shown and not name.startswith(left_out)}
    # A panel that is taller than the screen cannot be redrawn in place.
    spare_rows = console.height - len(console.render_lines(top, console.options.update_width(width))) - 7
    rest = _figures(others, width, max(1, min(MOST_ROWS, spare_rows)), unicode=bars is _BARS)
    title = f"flowrl  {_clock(report['elapsed_s'])}"
    return Panel(Group(top, "", curve, "", rest), title=title, title_align="left", border_style="dim", width=width + 4)


def _figures(figures: Report, width: int, most_rows: int, *, unicode: bool) -> Group:
    """In as many columns as fit, each read downwards."""
    names = [Text(" ".join(printable(name).split()), "dim") for name in figures]
    name_width = max(1, min(max(map(len, names), default=0), 40, width - _NUMBER_WIDTH - 1))
    columns = max(1, (width + 4) // (name_width + _NUMBER_WIDTH + 5))
    rows = min(most_rows, -(-len(names) // columns))
    lines: list[list[Text]] = [[] for _ in range(rows)]
    for index, (name, value) in enumerate(list(zip(names, figures.values(), strict=True))[: rows * columns]):
        name.truncate(name_width, overflow="ellipsis" if unicode else "crop", pad=True)
        lines[index % rows].append(Text.assemble(name, f" {_number(value):>{_NUMBER_WIDTH}}"))
    if (hidden := len(names) - rows * columns) > 0:
        lines.append([Text(f"and {hidden} more", "dim")])
    return Group(*map(Text("    ").join, lines))


def _curve(returns: Sequence[float], bars: str, width: int) -> Text:
    low, high = min(returns), max(returns)
    scale = f"  {_number(low)} to {_number(high)}"
    stride = -(-len(returns) // max(1, width - len(scale)))
    points = returns[::-stride][::-1]
    drawn = "".join(bars[int((point - low) / (high - low or 1) * (len(bars) - 1))] for point in points)
    return Text.assemble((drawn, "cyan"), (scale, "dim"))


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    whole = isinstance(value, int) or 1000 <= abs(value) < 1e9
    return f"{value:,.0f}" if whole else f"{value:.4g}"


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
