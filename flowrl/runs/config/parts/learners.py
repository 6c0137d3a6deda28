"""The settings of a group of learners."""

from __future__ import annotations

from collections.abc import Mapping

from flowrl.errors import ConfigError
from flowrl.learning.group.learner_group import LearnerGroup
from flowrl.learning.learner import Learner
from flowrl.limits import MAX_LEARNERS
from flowrl.runs.config.base import Config, option
from flowrl.runs.config.parts.optimizer import AnyLearner, OptimizerSettings
from flowrl.runs.config.parts.workers import ActorSettings

_FOR_EACH = ("cpus_per_learner", "gpus_per_learner", "resources_per_learner")


class LearnerSettings(OptimizerSettings, ActorSettings, added=("num_learners", *_FOR_EACH)):
    """The optimizer, and how many processes share its updates."""

    num_learners: int = option(
        1,
        "The number of learner processes among which each minibatch is split. With 1, the learner runs in the main "
        "process.",
        at_least=1,
        at_most=MAX_LEARNERS,
    )
    cpus_per_learner: float | None = option(
        None,
        "The CPU cores to reserve for each learner, if num_learners is above 1. By default each takes one core, and "
        "shares it if there are too few.",
        at_least=0,
    )
    gpus_per_learner: int = option(
        0, "The number of GPUs that each learner trains on, if num_learners is above 1.", at_least=0
    )
    resources_per_learner: Mapping[str, float] = option(
        {}, "Custom Ray resources to reserve for each learner, if num_learners is above 1."
    )

    def check(self) -> None:
        super().check()
        if (own := Config.built_in(self)).num_learners == 1:
            own.refuse_idle(*_FOR_EACH, because="num_learners is 1, so the learner is in this process")
        elif self.executor == "inline":
            own.refuse_idle("num_learners", because="the executor is inline, and each learner needs a process")

    def _placed(self, learner: AnyLearner) -> AnyLearner:
        if (own := Config.built_in(self)).num_learners == 1:
            return learner
        if not isinstance(learner, Learner):
            raise ConfigError(
                f"num_learners is {own.num_learners}, but a group of learners trains one policy of an env with one "
                "agent, and this env has many agents; use one learner"
            )
        return LearnerGroup(
            learner,
            num_learners=own.num_learners,
            executor=self.make_executor(),
            placement=self.make_placement(
                cpus=own.cpus_per_learner, gpus=own.gpus_per_learner, resources=own.resources_per_learner
            ),
            timeout_s=self.timeout_s,
            max_restarts=self.max_restarts,
        )
