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

    learning_rate: float = option(3e-4, "The learning rate of the Adam optimizer.", at_least=0)
    decay_updates: int | None = option(
        None,
        "Move the learning rate linearly to final_learning_rate over this many updates. With none, the learning rate "
        "is constant.",
        at_least=1,
    )
    final_learning_rate: float = option(
        0.0, "The learning rate that is reached after decay_updates updates, and kept from then on.", at_least=0
    )
    max_gradient_norm: float | None = option(
        0.5, "Scale a gradient down to this norm if its norm is larger. With none, gradients are not clipped.", above=0
    )
    num_devices: int | None = option(
        None,
        "The number of JAX devices, such as GPUs, among which the learner splits each minibatch. By default it uses "
        "all that JAX finds.",
        at_least=1,
    )
    bfloat16: bool = option(
        False,
        "Compute convolutions, and linear layers with at least 128 inputs and outputs, in bfloat16 during training. "
        "This is meant for GPUs. The weights, the optimizer, the loss and the workers stay in float32.",
    )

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
        """Returns Adam with this config's learning rate, its decay, and gradient clipping.

        Args:
            every_updates: The optimizer steps once in this many of the learner's updates. The decay follows the
                learner's count, so it still ends after `decay_updates`.
            momentum: The decay of Adam's first moment, beta 1.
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
        """Returns the learner that trains a policy with a loss.

        A schedule is a JAX function, such as an Optax schedule, of the learner's count of updates, in which each
        minibatch counts. It drives the numeric setting of its name in every loss, or in `prepare`, that has one: an
        attribute, or a function's keyword parameter. The value arrives as a traced array, so a loss cannot use it in an
        `if`. A schedule causes no recompilation, and goes on after a resume if it is passed again.

        Args:
            policy: The `Policy` or `PolicyStore` to train.
            loss: One loss, or a mapping from parts of the network to the losses that train them, in that order.
            optimizer: The user's own Optax optimizer. By default it is `make_optimizer()`.
            every_updates: For a mapping of losses, the parts that are trained only once in so many updates.
            loss_schedules: Schedules, by the name of the setting that each drives.
            **options: Further arguments of `Learner`, such as `epochs` or `prepare`.

        Returns:
            A `Learner`, or a `LearnerGroup` if `num_learners` is above 1. A `PolicyStore` gets a learner for each of
                its kinds, and is returned itself.

        Raises:
            ConfigError: A schedule names no numeric setting, a schedule or a changed setting would have no effect, or
                `num_learners` is above 1 for an env with many agents.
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
    """Keeps `loss_schedules=None` from an override of `make_learner`, which may not take that parameter."""
    own = vars(cls).get("make_learner")

    @functools.wraps(cls.make_learner)
    def make_learner(self: OptimizerSettings, /, *args: Value, **options: Value) -> Value:
        if options.get("loss_schedules") is None:
            options.pop("loss_schedules", None)
        override: Value = cast(Value, super(cls, self)).make_learner if own is None else own.__get__(self, cls)
        return override(*args, **options)

    cls.make_learner = make_learner  # type: ignore[method-assign,assignment]
