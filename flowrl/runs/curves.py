"""Reads runs back, and groups those that differ only in their seed."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import pathlib
import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from flowrl.errors import ConfigError
from flowrl.runs.config.file import UNSTORABLE
from flowrl.runs.config.options import STOP_CONDITIONS
from flowrl.runs.config.scalars import Settings
from flowrl.runs.reporting.metrics import METRICS, read_reports
from flowrl.runs.saving.folder import CONFIG, RUN
from flowrl.runs.saving.stored_settings import read_stored_settings

logger = logging.getLogger("flowrl")

BESIDE_THE_POINT = (
    "format_version",
    "seed",
    "checkpoint_every_s",
    "keep_checkpoints",
    "checkpoint_replay",
    "report_every_s",
)
"""Settings that, like the stop conditions, do not make a run another experiment."""

MOST_POINTS = 1000
MOST_SETTINGS_IN_A_LABEL = 4

Curve = tuple[NDArray[np.float64], NDArray[np.float64]]


@dataclasses.dataclass(frozen=True)
class PastRun:
    """A run's folder, as read.

    Attributes:
        settings: What tells it from other experiments. If it recorded none, its path without the seed does.
    """

    path: pathlib.Path
    settings: Settings
    reports: Sequence[Mapping[str, float | None]]

    @classmethod
    def read(cls, path: pathlib.Path) -> PastRun:
        if not path.is_dir():
            raise ConfigError(
                f"{path} is a file; give a run's folder" if path.exists() else f"there is no folder {path}"
            )
        try:
            reports = list(read_reports(path))
        except OSError as error:
            raise ConfigError(f"cannot read {path / METRICS}: {error.strerror}") from None
        if not reports:
            inside = any(path.glob(f"*/{METRICS}"))
            hint = f"; for the runs in it, give {path / '*'}" if inside else f": {METRICS} is missing, empty or damaged"
            raise ConfigError(f"{path} has no reports{hint}")
        config = _read_object(path / CONFIG) if os.path.lexists(path / CONFIG) else read_stored_settings(path)
        record = _read_object(path / RUN)
        settings = {key: value for key, value in config.items() if key not in (*BESIDE_THE_POINT, *STOP_CONDITIONS)}
        if "plan" not in settings or UNSTORABLE in settings.values():  # It may differ in ways that no file shows.
            settings |= {"folder": _without_seed(path, record.get("seed")), "stages": record.get("stages")}
        return cls(path, settings, reports)

    def curve(self, x: str, y: str) -> Curve:
        """The reports that have both, by rising x. Of those with the same x, the last."""
        points = {at: one[y] for one in self.reports if (at := one.get(x)) is not None and one.get(y) is not None}
        return np.array(sorted(points), float), np.array([points[key] for key in sorted(points)], float)


def group_runs(runs: Sequence[PastRun]) -> list[list[PastRun]]:
    """The runs with equal settings, in the order in which they were given."""
    groups: dict[str, list[PastRun]] = {}
    for run in runs:
        groups.setdefault(json.dumps(run.settings, sort_keys=True), []).append(run)
    return list(groups.values())


def label_groups(groups: Sequence[Sequence[PastRun]]) -> list[str]:
    """Each group's plan and env where those differ, and the settings that tell it from others of that plan."""
    everyone = [group[0].settings for group in groups]
    heads = [key for key in ("plan", "env") if len({str(one[key]) for one in everyone if key in one}) > 1]
    if any("plan" not in one for one in everyone) or len(groups) == 1:
        heads = list(dict.fromkeys(["plan", *heads]))
    labels = []
    for own in everyone:
        peers = [one for one in everyone if one.get("plan") == own.get("plan")]
        keys = [key for key in own if key not in ("plan", "env", "folder", "stages")]
        differing = [
            f"{key}={_show(own[key])}" for key in keys if any(one.get(key, own[key]) != own[key] for one in peers)
        ]
        labels.append([str(own[key]) for key in ("folder", *heads) if key in own] + differing)
    short = [", ".join(parts[:MOST_SETTINGS_IN_A_LABEL]) for parts in labels]
    return [
        (label + ", ..." * (len(parts) > MOST_SETTINGS_IN_A_LABEL) if short.count(label) == 1 else ", ".join(parts))
        or str(group[0].path)
        for label, parts, group in zip(short, labels, groups, strict=True)
    ]


def align(curves: Sequence[Curve], *, fill: int = 0) -> Curve:
    """Shared x values, and a row of y for each curve. A row is NaN before its curve begins and after it ends.

    `fill` adds that many evenly spaced points, so that a band follows sparse curves where they cross or end.
    """
    xs = np.unique(np.concatenate([x for x, _ in curves]))
    xs = np.union1d(xs, np.linspace(xs[0], xs[-1], fill))
    if len(xs) > MOST_POINTS:
        ends = [x[index] for x, _ in curves for index in (0, -1)]
        xs = np.unique([*np.linspace(xs[0], xs[-1], MOST_POINTS), *ends])
    return xs, np.stack([np.interp(xs, x, y, left=np.nan, right=np.nan) for x, y in curves])


def _read_object(path: pathlib.Path) -> dict[str, object]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError):
        logger.warning("%s is missing or damaged, so its run may not be grouped with its other seeds", path)
        return {}


def _without_seed(path: pathlib.Path, seed: object) -> str:
    """`runs/a-seed3` becomes `runs/a-seed*` if its seed is 3."""
    return re.sub(rf"(.*)(?<!\d)0*{re.escape(str(seed))}(?!\d)", r"\1*", os.path.normpath(path))


def _show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
