"""The settings of a plan's optimizer, and the learner that is made from them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import TypeAlias, cast, overload

import optax

from flowrl.learning.learner import Learner
from flowrl.learning.store.policy_store import PolicyStore
from flowrl.learning.updates.objective import LearningStep
from flowrl.losses.context import Loss, Prepare
from flowrl.losses.scheduled import Scheduled, ScheduledLoss, Schedules, check_schedules, schedules_for
from flowrl.policies.policy import Policy
from flowrl.runs.config.base import option
from flowrl.runs.config.parts.env import EnvSettings
from flowrl.runs.config.parts.network import AnyPolicy
from flowrl.runs.config.scalars import Value

Losses: TypeAlias = Loss | Mapping[str, Loss]
Optimizer: TypeAlias = optax.GradientTransformation | None
AnyLearner: TypeAlias = Learner | PolicyStore


class OptimizerSettings(EnvSettings):
    """Adam, and the devices that run it."""

    learning_rate: float = option(3e-4, "Adam's step size.", at_least=0)
    decay_updates: int | None = option(None, "Updates over which the step size moves to its final value.", at_least=1)
    final_learning_rate: float = option(0.0, "The step size after decay_updates.", at_least=0)
    max_gradient_norm: float | None = option(0.5, "Larger gradients are scaled down to this norm.", above=0)
    num_devices: int | None = option(None, "Devices that share each update. By default, all.", at_least=1)
    bfloat16: bool = option(False, "For a GPU: train with convolutions and wide layers computing in bfloat16.")

    def __init_subclass__(cls, *, added: Collection[str] = ()) -> None:
        super().__init_subclass__(added=added)
        owner = next(base for base in cls.__mro__ if "make_learner" in vars(base))
        if owner is cls or not issubclass(owner, OptimizerSettings):  # The second is a mixin.
            _omit_absent_schedules(cls)

    def check(self) -> None:
        super().check()
        if self.decay_updates is None:
            self.refuse_idle("final_learning_rate", because="decay_updates is not set")

    def make_optimizer(self, *, every_updates: int = 1, momentum: float = 0.9) -> optax.GradientTransformation:
        """Adam with this step size, decay and gradient clipping, for a step that runs that often.

        `momentum` is the decay of its first moment, beta 1.
        """
        final = self.learning_rate if self.decay_updates is None else self.final_learning_rate
        # Always a schedule, so that the optimizer's state has one structure whatever the settings.
        step_size = optax.linear_schedule(self.learning_rate, final, self.decay_updates or 1)
        adam = optax.adam(lambda count: step_size((count + 1) * every_updates - 1), b1=momentum, eps=1e-5)
        clip = optax.identity() if self.max_gradient_norm is None else optax.clip_by_global_norm(self.max_gradient_norm)
        return optax.flatten(optax.chain(clip, adam))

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
        if optimizer is not None:
            idle = ("learning_rate", "decay_updates", "final_learning_rate", "max_gradient_norm")
            self.refuse_idle(*idle, because="the plan was given an optimizer of your own")
        options = {"num_devices": self.num_devices, "bfloat16": self.bfloat16, "seed": self.seed, **options}
        if loss_schedules is not None:
            loss, options["prepare"] = self._scheduled(loss, options.get("prepare"), loss_schedules)

        def step(part: str, own: Loss) -> LearningStep:
            every = (every_updates or {}).get(part, 1)
            adam = optimizer or self.make_optimizer(every_updates=every)
            return LearningStep(own, adam, params=(part,), every_updates=every)

        def learner(kind: Policy) -> Learner:
            if isinstance(loss, Mapping):
                return Learner(kind, steps={part: step(part, own) for part, own in loss.items()}, **options)
            return Learner(kind, loss, optimizer or self.make_optimizer(), **options)

        if not isinstance(policy, PolicyStore):
            return self._placed(learner(policy))
        for kind in policy.kinds.values():
            policy.add_learner(learner(kind))
        return self._placed(policy)

    def _placed(self, learner: AnyLearner) -> AnyLearner:
        """The learner where it is to run, which without further settings is in the driver."""
        return learner

    def _scheduled(self, loss: Losses, prepare: Prepare | None, schedules: Schedules) -> tuple[Losses, Prepare | None]:
        losses = list(loss.values()) if isinstance(loss, Mapping) else [loss]
        check_schedules(losses if prepare is None else [*losses, prepare], schedules)
        # The discount also serves reward normalization.
        self.refuse_idle(*schedules.keys() - {"gamma"}, because="the plan was given a schedule for it")

        def scheduled(one: Loss) -> Loss:
            return ScheduledLoss(one, own) if (own := schedules_for(one, schedules)) else one

        if prepare is not None and (own := schedules_for(prepare, schedules)):
            prepare = Scheduled(prepare, own)
        if isinstance(loss, Mapping):
            return {part: scheduled(one) for part, one in loss.items()}, prepare
        return scheduled(loss), prepare


def _omit_absent_schedules(cls: type[OptimizerSettings]) -> None:
    """Keeps `loss_schedules=None` from an override of `make_learner`, which may be older than that parameter."""
    own = vars(cls).get("make_learner")

    @functools.wraps(cls.make_learner)
    def make_learner(self: OptimizerSettings, /, *args: Value, **options: Value) -> Value:
        if options.get("loss_schedules") is None:
            options.pop("loss_schedules", None)
        override: Value = cast(Value, super(cls, self)).make_learner if own is None else own.__get__(self, cls)
        return override(*args, **options)

    cls.make_learner = make_learner  # type: ignore[method-assign,assignment]
