"""The settings of a group of learners."""

from __future__ import annotations

from collections.abc import Mapping
from typing import overload

from flowrl.errors import ConfigError
from flowrl.learning.group.learner_group import LearnerGroup
from flowrl.learning.learner import Learner
from flowrl.limits import MAX_LEARNERS
from flowrl.losses.scheduled import Schedules
from flowrl.policies.policy import Policy
from flowrl.runs.config.base import option
from flowrl.runs.config.parts.network import AnyPolicy
from flowrl.runs.config.parts.optimizer import AnyLearner, Losses, Optimizer, OptimizerSettings
from flowrl.runs.config.parts.workers import ActorSettings
from flowrl.runs.config.scalars import Value

_FOR_EACH = ("cpus_per_learner", "gpus_per_learner", "resources_per_learner")


class LearnerSettings(OptimizerSettings, ActorSettings, added=("num_learners", *_FOR_EACH)):
    """The optimizer, and how many processes share its updates."""

    num_learners: int = option(
        1, "Actors that share each update. With 1, the learner is in this process.", at_least=1, at_most=MAX_LEARNERS
    )
    cpus_per_learner: float | None = option(
        None, "Cores that each of several learners needs. By default one, shared if too few.", at_least=0
    )
    gpus_per_learner: int = option(0, "GPUs that each of several learners trains on.", at_least=0)
    resources_per_learner: Mapping[str, float] = option({}, "Custom Ray resources for each of several learners.")

    def check(self) -> None:
        super().check()
        if (own := self.built_in).num_learners == 1:
            own.refuse_idle(*_FOR_EACH, because="num_learners is 1, so the learner is in this process")
        elif self.executor == "inline":
            own.refuse_idle("num_learners", because="the executor is inline, and each learner needs a process")

    @overload
    def make_learner(self, policy: Policy, loss: Losses, optimizer: Optimizer = None, **options: Value) -> Learner: ...
    @overload
    def make_learner(
        self, policy: AnyPolicy, loss: Losses, optimizer: Optimizer = None, **options: Value
    ) -> AnyLearner: ...
    def make_learner(
        self,
        policy: AnyPolicy,
        loss: Losses,
        optimizer: Optimizer = None,
        *,
        every_updates: Mapping[str, int] | None = None,
        loss_schedules: Schedules | None = None,
        **options: Value,
    ) -> AnyLearner:
        """A `Learner` with these options, and the user's own optimizer or else `make_optimizer()`.

        Several losses are steps, in order, and each trains the part of the network that its key names.
        `every_updates` then says which of them run less often. A store gets a learner for each of its kinds,
        and is returned itself. With `num_learners` above 1, the result is a `LearnerGroup`.

        `loss_schedules` are functions of the count of updates. Each drives the numeric setting of its name in
        every loss, or in `prepare`, that has one: an attribute, or a function's keyword parameter.

        Raises:
            ConfigError: A schedule names no numeric setting, or a schedule or a setting would have no effect.
        """
        options = {"every_updates": every_updates, "loss_schedules": loss_schedules, **options}
        learner = super().make_learner(policy, loss, optimizer, **options)
        if (own := self.built_in).num_learners == 1:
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
