"""Sums a run up, about once a second."""

from __future__ import annotations

import math
import numbers
import statistics
from collections import deque
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from flowrl.dataflow.actors import ActorGroup
from flowrl.dataflow.run import Run
from flowrl.dataflow.step import walk
from flowrl.ops.evaluation import Evaluate
from flowrl.ops.results import EPISODES, EVALUATIONS, Evaluation
from flowrl.rollout.episodes import Episode

WINDOW_EPISODES = 100
COUNTERS = ("env_steps", "trained_rows", "updates", "episodes")

Report: TypeAlias = dict[str, Any]


class Monitor:
    """Follows a run's episodes and evaluations, and makes its reports. Make it before the run opens."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._new_episodes = run.ledger.subscribe(EPISODES)
        self._new_evaluations = run.ledger.subscribe(EVALUATIONS)
        self._window: deque[Episode] = deque(maxlen=WINDOW_EPISODES)
        self._evaluation: Evaluation | None = None
        self._evaluates = any(isinstance(step, Evaluate) for _, step in walk(run.stages))
        self._score: float | None = None
        self._previous = (0.0, 0)

    @property
    def elapsed_s(self) -> float:
        return self._run.elapsed_s

    def count(self, name: str) -> int:
        return self._run.ledger.counters.get(name, 0)

    def score(self) -> float | None:
        """The return that the run is judged by: the last evaluation's if it has any, or else the window's."""
        if self._new_episodes or self._new_evaluations:
            while self._new_episodes:
                self._window.append(self._new_episodes.popleft())
            while self._new_evaluations:
                self._evaluation = self._new_evaluations.popleft()
            judged = self._window if not self._evaluates else self._evaluation.episodes if self._evaluation else ()
            self._score = _mean(episode.total_reward for episode in judged)
        return self._score

    def report(self) -> Report:
        """The run's figures now. Metrics are means since the previous report."""
        self.score()
        elapsed_s, env_steps = self.elapsed_s, self.count("env_steps")
        before_s, steps_before = self._previous
        self._previous = elapsed_s, env_steps
        groups = [resource for resource in self._run.resources.values() if isinstance(resource, ActorGroup)]
        report: Report = {"elapsed_s": round(elapsed_s, 3), **{name: self.count(name) for name in COUNTERS}}
        report |= _summary("episode", self._window)
        if self._evaluates:
            report |= _summary("eval", self._evaluation.episodes if self._evaluation else ())
        report["env_steps_per_s"] = round((env_steps - steps_before) / max(elapsed_s - before_s, 1e-9), 1)
        report["restarts"] = sum(group.restarts for group in groups)
        logged = {**dict(self._run.ledger.counters), **self._run.ledger.take_metrics()}
        report |= {name: value for name, value in sorted(logged.items()) if name not in report}
        return {name: None if value is None or not math.isfinite(value) else value for name, value in report.items()}


def _summary(prefix: str, episodes: Iterable[Episode]) -> Report:
    episodes = list(episodes)
    returns = [episode.total_reward for episode in episodes]
    summary = {
        f"{prefix}_return_mean": _mean(returns),
        f"{prefix}_return_min": min(returns, default=None),
        f"{prefix}_return_max": max(returns, default=None),
        f"{prefix}_length_mean": _mean(episode.length for episode in episodes),
    }
    for key in sorted({key for episode in episodes for key in episode.info}):
        values = [episode.info.get(key) for episode in episodes]
        if numeric := [float(value) for value in values if isinstance(value, numbers.Real | np.bool_)]:
            summary[f"{prefix}_info/{key}"] = _mean(numeric)
    return summary


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return statistics.fmean(values) if values else None
