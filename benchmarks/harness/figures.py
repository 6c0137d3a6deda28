"""From a contestant's reports to its figures."""

from __future__ import annotations

import json
import pathlib
from collections.abc import Sequence
from typing import Any, TypeAlias

Report: TypeAlias = dict[str, Any]
Run: TypeAlias = dict[str, Any]

MIN_INTERVALS = 3


def read_reports(file: pathlib.Path) -> list[Report]:
    """Leaves out a last line that is still being written."""
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def throughput(reports: Sequence[Report], rows_per_env_step: float, warm_up_s: float, window_s: float) -> Run | None:
    """The figures of the window after the warm-up, or None until that is complete.

    The warm-up counts from the first update, so that imports, compiling and filling a buffer come before it. An env
    step counts only as far as it was trained on as often as the workload asks.
    """
    working = [report for report in reports if report["updates" if rows_per_env_step else "env_steps"]]
    warm = [report for report in working if report["elapsed_s"] >= working[0]["elapsed_s"] + warm_up_s]
    last = next((end for end in warm[MIN_INTERVALS:] if end["elapsed_s"] >= warm[0]["elapsed_s"] + window_s), None)
    if last is None:
        return None
    seconds, steps, rows, updates = (
        last[name] - warm[0][name] for name in ("elapsed_s", "env_steps", "trained_rows", "updates")
    )
    counted = min(steps, rows / rows_per_env_step) if rows_per_env_step else steps
    return {
        "env_steps_per_s": round(counted / seconds, 1),
        "window_s": round(seconds, 2),
        "env_steps": steps,
        "trained_rows": rows,
        "updates": updates,
    }


def first_reaching(reports: Sequence[Report], mean_return: float) -> Report | None:
    return next((report for report in reports if (report["episode_return_mean"] or 0) >= mean_return), None)


def first_trained(reports: Sequence[Report]) -> Report | None:
    return next((report for report in reports if report["updates"]), None)
