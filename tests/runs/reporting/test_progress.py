import io

import pytest
from rich.console import Console

from flowrl.runs.reporting import progress

REPORT = {
    "elapsed_s": 3725.0,
    "env_steps": 123_456_789,
    "env_steps_per_s": 54_000.0,
    "updates": 1_234_567,
    "episodes": 99_000,
    "episode_return_mean": -123.456,
    "[red]a\x1b[2J\n:smile:": 1.0,
    **{f"policy_{number}/episode_return_mean": 0.5 for number in range(200)},
}


@pytest.mark.parametrize(("width", "height"), [(40, 20), (80, 24), (200, 60)])
def test_the_panel_fits_the_screen_with_whole_figures_and_names_as_text(width, height):
    console = Console(file=io.StringIO(), width=width, height=height, color_system=None)
    console.print(progress._panel(REPORT, list(range(500)), progress._BARS, console))
    shown = console.file.getvalue()
    assert len(shown.splitlines()) < height
    assert max(map(len, shown.splitlines())) <= width
    for text in ("1:02:05", "123,456,789", "1,234,567", "-123.5", "0 to 499", r"[red]a\x1b[2J :smile:", " more"):
        assert text in shown
