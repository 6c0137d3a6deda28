"""The settings that most plans share, as the sum of their parts."""

from __future__ import annotations

from typing import Literal

from flowrl.limits import MAX_UNITS
from flowrl.runs.config.base import option
from flowrl.runs.config.parts.evaluation import EvaluationSettings
from flowrl.runs.config.parts.optimizer import OptimizerSettings
from flowrl.runs.config.parts.workers import WorkerSettings


# Fields, and so flags, come in the reverse order of the bases.
class PlanConfig(EvaluationSettings, OptimizerSettings, WorkerSettings):
    """Settings for a plan with an env, workers and a learner. Its `make_` methods build those."""

    def check(self) -> None:
        super().check()
        if not self.num_workers and not self.eval_workers and self.remote_envs == "off":
            self.refuse_idle("address", because="num_workers is 0, so nothing runs on Ray")


class MemoryConfig(PlanConfig):
    """Settings for a plan whose built-in network can be recurrent."""

    memory: Literal["none", "lstm", "gru"] = option("none", "The built-in network's memory: none, lstm or gru.")
    memory_size: int = option(64, "The memory's units.", at_least=1, at_most=MAX_UNITS)

    def check(self) -> None:
        super().check()
        if self.memory == "none":
            self.refuse_idle("memory_size", because="memory is none")

    def _torso_fields(self) -> tuple[str, ...]:
        return (*super()._torso_fields(), *(() if self.memory == "none" else ("memory", "memory_size")))
