"""The settings that most plans share, as the sum of their parts."""

from __future__ import annotations

from flowrl.runs.config.base import Config
from flowrl.runs.config.parts.evaluation import EvaluationSettings
from flowrl.runs.config.parts.learners import LearnerSettings
from flowrl.runs.config.parts.memory import MemorySettings
from flowrl.runs.config.parts.workers import WorkerSettings


# Fields, and so flags, come in the reverse order of the bases.
class PlanConfig(EvaluationSettings, LearnerSettings, WorkerSettings):
    """The settings of a plan that has an env, workers and a learner.

    Subclass it for a plan of your own. The `make_` methods build the plan's parts from the settings, usually in this
    order: `make_network`, `make_policy`, `make_workers`, `make_learner` and `make_evaluation`.
    """

    def check(self) -> None:
        super().check()
        on_actors = self.num_workers or self.eval_workers or Config.built_in(self).num_learners > 1
        if not on_actors and self.remote_envs == "off":
            self.refuse_idle("address", because="num_workers is 0, so nothing runs on Ray")


class MemoryConfig(MemorySettings, PlanConfig):
    """A `PlanConfig` for a plan whose built-in network can be recurrent."""
