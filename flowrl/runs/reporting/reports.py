"""Sums a run up, about once a second."""

from __future__ import annotations

import logging
import math
from collections import deque
from typing import Any, TypeAlias

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.plan.step import walk
from flowrl.dataflow.runner.run import Run
from flowrl.datasets.logged import LoggedData
from flowrl.ops.evaluation import Evaluate
from flowrl.ops.results import EPISODES, Evaluation, evaluations_of
from flowrl.rollout.episodes import Episode
from flowrl.rollout.group import WorkerGroup
from flowrl.runs.reporting.summaries import Figures, Summarizer, mean
from flowrl.trees import State

logger = logging.getLogger("flowrl")

WINDOW_EPISODES = 100
COUNTERS = ("env_steps", "trained_rows", "updates", "episodes")

Report: TypeAlias = dict[str, Any]


class Monitor:
    """Follows a run's episodes and evaluations, and makes its reports. Make it before the run opens.

    The plan's first `Evaluate` stage gives the run's score, and the figures whose names begin with `eval_`.
    Where there are several, each also reports under its own name.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._stages = {name: step for name, step in walk(run.stages) if isinstance(step, Evaluate)}
        self._scoring_stage = next(iter(self._stages), None)
        self._new_episodes = run.telemetry.subscribe(EPISODES)
        self._new_evaluations = {name: run.telemetry.subscribe(evaluations_of(name)) for name in self._stages}
        evaluating = {id(stage.workers) for stage in self._stages.values()}
        training = [one for one in run.resources.values() if id(one) not in evaluating]
        self._info_keys = sorted({key for one in training if isinstance(one, WorkerGroup) for key in one.info_keys})
        has_data = any(isinstance(one, LoggedData) for one in training)
        self.offline = has_data and not any(isinstance(one, WorkerGroup) for one in training)
        self._summarizer = Summarizer()
        self._window: deque[Episode] = deque(maxlen=WINDOW_EPISODES)
        self._evaluations: dict[str, Evaluation] = {}
        self._score: float | None = None
        self._previous = (0.0, 0)
        self._updates_before = 0
        self._shadowed: set[str] = set()
        self._earlier = {"elapsed_s": 0.0, "restarts": 0}
        if len(self._stages) > 1:
            logger.warning(
                "the stages %s each report as NAME/eval_return_mean; the first, %s, also gives eval_return_mean, "
                "so it alone decides stop_return and the best checkpoint",
                ", ".join(self._stages),
                self._scoring_stage,
            )

    @property
    def elapsed_s(self) -> float:
        return self._earlier["elapsed_s"] + self._run.elapsed_s

    @property
    def evaluates(self) -> bool:
        return bool(self._stages)

    def count(self, name: str) -> int:
        return self._run.telemetry.counters.get(name, 0)

    def score(self) -> float | None:
        """The return that the run is judged by: its first `Evaluate` stage's if it has one, or else the window's."""
        if self._new_episodes or any(self._new_evaluations.values()):
            numeric = self._summarizer.numeric
            while self._new_episodes:
                self._window.append(numeric(self._new_episodes.popleft()))
            for name, new in self._new_evaluations.items():
                while new:
                    evaluation = new.popleft()
                    self._evaluations[name] = Evaluation(tuple(map(numeric, evaluation.episodes)), evaluation.updates)
            self._rescore()
        return self._score

    def report(self) -> Report:
        """The run's figures now. Metrics are means since the previous report."""
        self.score()
        elapsed_s, env_steps = self.elapsed_s, self.count("env_steps")
        before_s, steps_before = self._previous
        self._previous = elapsed_s, env_steps
        report: Report = {"elapsed_s": round(elapsed_s, 3), **{name: self.count(name) for name in COUNTERS}}
        report |= self._summarizer.summarize("episode", self._window, self._info_keys)
        report |= self._evaluation_figures()
        report["env_steps_per_s"] = round((env_steps - steps_before) / max(elapsed_s - before_s, 1e-9), 1)
        if self.offline:
            updates, self._updates_before = report["updates"] - self._updates_before, report["updates"]
            report["updates_per_s"] = round(updates / max(elapsed_s - before_s, 1e-9), 1)
        report["restarts"] = self._restarts()
        metrics = self._run.telemetry.take_metrics()
        for name in sorted((metrics.keys() & report.keys()) - self._shadowed):
            logger.warning("the logged metric %r is left out, because every report has that name; rename it", name)
            self._shadowed.add(name)
        logged = {**dict(self._run.telemetry.counters), **metrics}
        report |= {name: value for name, value in sorted(logged.items()) if name not in report}
        return {name: None if value is None or not math.isfinite(value) else value for name, value in report.items()}

    def get_state(self) -> State:
        self.score()
        evaluated_keys = {key for stage in self._stages.values() for key in stage.workers.info_keys}
        return {
            "window": list(self._window),
            "evaluation": self._evaluations.get(self._scoring_stage or ""),
            "evaluations": {name: self._evaluations.get(name) for name in self._stages},
            "info_keys": sorted({*self._info_keys, *evaluated_keys}),  # For `flowrl eval`.
            "info_flags": sorted(self._summarizer.flags),
            "elapsed_s": self.elapsed_s,
            "env_steps": self.count("env_steps"),
            "updates": self.count("updates"),
            "restarts": self._restarts(),
        }

    def set_state(self, state: State) -> None:
        self._window.extend(state["window"])
        self._summarizer = Summarizer(state.get("info_flags", ()))
        # A state without `evaluations` has only the latest one, and does not say which stage's it is.
        saved = state.get("evaluations", {})
        if len(self._stages) == 1 and len(saved) <= 1:
            saved = dict.fromkeys(self._stages, state["evaluation"])
        self._evaluations = {name: saved[name] for name in self._stages if saved.get(name) is not None}
        self._earlier = {"elapsed_s": state["elapsed_s"], "restarts": state["restarts"]}
        self._previous = state["elapsed_s"], state["env_steps"]
        self._updates_before = state.get("updates", 0)
        self._rescore()

    def _evaluation_figures(self) -> Figures:
        figures: Figures = {}
        for name, stage in self._stages.items():
            own = self._summarizer.summarize("eval", self._evaluated(name), stage.workers.info_keys)
            if name == self._scoring_stage:
                figures |= own
            if len(self._stages) > 1:
                figures |= {f"{name}/{key}": value for key, value in own.items()}
        return figures

    def _evaluated(self, stage: str) -> tuple[Episode, ...]:
        return self._evaluations[stage].episodes if stage in self._evaluations else ()

    def _rescore(self) -> None:
        episodes = self._window if self._scoring_stage is None else self._evaluated(self._scoring_stage)
        self._score = mean(episode.total_reward for episode in episodes)

    def _restarts(self) -> int:
        groups = [resource for resource in self._run.resources.values() if isinstance(resource, ActorGroup)]
        return int(self._earlier["restarts"]) + sum(group.restarts for group in groups)
