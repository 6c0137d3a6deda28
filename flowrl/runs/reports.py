"""Sums a run up, about once a second."""

from __future__ import annotations

import logging
import math
import numbers
import statistics
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from flowrl.dataflow.actors import ActorGroup
from flowrl.dataflow.run import Run
from flowrl.dataflow.step import walk
from flowrl.ops.evaluation import Evaluate
from flowrl.ops.results import EPISODES, EVALUATIONS, Evaluation
from flowrl.rollout.episodes import Episode

logger = logging.getLogger("flowrl")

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
        self._shadowed: set[str] = set()
        self._earlier = {"elapsed_s": 0.0, "restarts": 0}

    @property
    def elapsed_s(self) -> float:
        return self._earlier["elapsed_s"] + self._run.elapsed_s

    def count(self, name: str) -> int:
        return self._run.ledger.counters.get(name, 0)

    def score(self) -> float | None:
        """The return that the run is judged by: the last evaluation's if it has any, or else the window's."""
        if self._new_episodes or self._new_evaluations:
            while self._new_episodes:
                self._window.append(_storable(self._new_episodes.popleft()))
            while self._new_evaluations:
                evaluation = self._new_evaluations.popleft()
                self._evaluation = Evaluation(tuple(map(_storable, evaluation.episodes)), evaluation.updates)
            self._rescore()
        return self._score

    def report(self) -> Report:
        """The run's figures now. Metrics are means since the previous report."""
        self.score()
        elapsed_s, env_steps = self.elapsed_s, self.count("env_steps")
        before_s, steps_before = self._previous
        self._previous = elapsed_s, env_steps
        report: Report = {"elapsed_s": round(elapsed_s, 3), **{name: self.count(name) for name in COUNTERS}}
        report |= summarize("episode", self._window)
        if self._evaluates:
            report |= summarize("eval", self._evaluation.episodes if self._evaluation else ())
        report["env_steps_per_s"] = round((env_steps - steps_before) / max(elapsed_s - before_s, 1e-9), 1)
        report["restarts"] = self._restarts()
        metrics = self._run.ledger.take_metrics()
        for name in sorted((metrics.keys() & report.keys()) - self._shadowed):
            logger.warning("the logged metric %r is left out, because every report has that name; rename it", name)
            self._shadowed.add(name)
        logged = {**dict(self._run.ledger.counters), **metrics}
        report |= {name: value for name, value in sorted(logged.items()) if name not in report}
        return {name: None if value is None or not math.isfinite(value) else value for name, value in report.items()}

    def get_state(self) -> dict[str, Any]:
        self.score()
        return {
            "window": list(self._window),
            "evaluation": self._evaluation,
            "elapsed_s": self.elapsed_s,
            "env_steps": self.count("env_steps"),
            "restarts": self._restarts(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._window.extend(state["window"])
        self._evaluation = state["evaluation"]
        self._earlier = {"elapsed_s": state["elapsed_s"], "restarts": state["restarts"]}
        self._previous = state["elapsed_s"], state["env_steps"]
        self._rescore()

    def _rescore(self) -> None:
        evaluated = self._evaluation.episodes if self._evaluation else ()
        self._score = _mean(episode.total_reward for episode in (evaluated if self._evaluates else self._window))

    def _restarts(self) -> int:
        groups = [resource for resource in self._run.resources.values() if isinstance(resource, ActorGroup)]
        return int(self._earlier["restarts"]) + sum(group.restarts for group in groups)


def _storable(episode: Episode) -> Episode:
    """An env may put anything in its info, and reports need only the numbers."""
    info = {key: float(value) for key, value in episode.info.items() if isinstance(value, numbers.Real | np.bool_)}
    return episode._replace(total_reward=float(episode.total_reward), length=int(episode.length), info=info)


def summarize(prefix: str, episodes: Iterable[Episode]) -> Report:
    """The returns, lengths and info of some episodes, under names that begin with `prefix`."""
    episodes = list(episodes)
    returns = [episode.total_reward for episode in episodes]
    summary = {
        f"{prefix}_return_mean": _mean(returns),
        f"{prefix}_return_min": min(returns, default=None),
        f"{prefix}_return_max": max(returns, default=None),
        f"{prefix}_length_mean": _mean(episode.length for episode in episodes),
    }
    for key in sorted({key for episode in episodes for key in episode.info}):
        summary[f"{prefix}_info/{key}"] = _mean(episode.info[key] for episode in episodes if key in episode.info)
    by_policy: dict[str, list[float]] = {}
    for _, policy, total_reward in (seat for episode in episodes for seat in episode.seats):
        by_policy.setdefault(policy, []).append(total_reward)
    return summary | {f"{policy}/{prefix}_return_mean": _mean(own) for policy, own in sorted(by_policy.items())}


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return statistics.fmean(values) if values else None
