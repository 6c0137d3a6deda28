"""The trainer of a single policy, and the adapter that makes one of any object with a learner's methods."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, cast

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.context import Context, HasWeights
from flowrl.errors import ConfigError
from flowrl.learning.trainer import PolicyLearner, PolicyLoss, Trainer, UpdateSettings
from flowrl.policies.weights import Weights, weights_key
from flowrl.visibility import as_built_in, internal, users_classes

LearnerLike: TypeAlias = Any
"""A `Trainer`, or a user's own object with those of a `Learner`'s members that its plan uses."""


class _OwnLearner(PolicyLearner, PolicyLoss, HasWeights, UpdateSettings, Protocol):
    def weights(self) -> Weights: ...


class SingleTrainer(Trainer):
    """Is its own learner and its own loss, whichever policy an item names. A subclass must be an `_OwnLearner`."""

    @property
    @internal
    def weights_key(self) -> str:
        """The key under which its weights are published to workers."""
        return weights_key(self.policy.name)

    def learner_for(
        self: _OwnLearner, policy: str, context: Context
    ) -> contextlib.AbstractContextManager[PolicyLearner]:
        return contextlib.nullcontext(self)

    def weights_for(self: _OwnLearner, policy: str) -> Weights:
        return self.weights()

    def loss_for(self: _OwnLearner, policy: str, context: Context) -> tuple[PolicyLoss, Weights]:
        return self, context.weights(self)

    def send_weights(self: _OwnLearner, workers: ActorGroup) -> None:
        workers.publish(self.weights_key, self.weights())

    def update_settings(self: _OwnLearner) -> Sequence[UpdateSettings]:
        return (self,)


class _Adapter(Trainer):
    """Reads a member of the object only when a stage needs it, since the object may lack the others."""

    def __init__(self, learner: LearnerLike) -> None:
        self._learner = learner

    def __getattr__(self, name: str) -> object:  # For `policy` and `updates`.
        return getattr(self._learner, name)

    def learner_for(self, policy: str, context: Context) -> contextlib.AbstractContextManager[PolicyLearner]:
        return contextlib.nullcontext(self._learner)

    def loss_for(self, policy: str, context: Context) -> tuple[PolicyLoss, Weights]:
        return self._learner, context.weights(self._learner)

    def send_weights(self, workers: ActorGroup) -> None:
        workers.publish(self._learner.weights_key, self._learner.weights())

    def keep_target(self, *, every_updates: int, tau: float) -> None:
        self._learner.keep_target(every_updates=every_updates, tau=tau)

    def check_batch_shape(self, length: int, columns: int) -> None:
        self._learner.check_batch_shape(length, columns)

    def update_settings(self) -> Sequence[UpdateSettings]:
        return (self._learner,)


class _Subclassed:
    """A user's subclass of a built-in trainer. It may be older than `Trainer`, and use those names for other things."""

    _LATER = frozenset(vars(Trainer)) - {"keep_target", "check_batch_shape"}

    def __init__(self, learner: Trainer) -> None:
        self._learner = learner

    def __getattr__(self, name: str) -> object:
        return getattr(as_built_in(self._learner) if name in self._LATER else self._learner, name)


def as_trainer(learner: object) -> Trainer:
    """A stage's learner as a `Trainer`.

    Stages keep the object itself and call this at each use, since a run finds resources in a stage's attributes, and
    on an actor replaces them with their handles.
    """
    if not isinstance(learner, Trainer):
        return _Adapter(learner)
    if not (users := users_classes(learner)) or any(Trainer in cls.__bases__ for cls in users):
        return learner
    return cast(Trainer, _Subclassed(learner))


def check_trainer(step: object, learner: object, *, on_actors: bool = False) -> LearnerLike:
    """Returns a stage's first argument, or raises `ConfigError`. `on_actors` allows one that trains on its actors."""
    stage, given = type(step).__name__, type(learner).__name__
    if as_trainer(learner).trains_on_actors and not on_actors:
        raise ConfigError(f"{stage} takes the PolicyStore first, not its {given}")
    if not (hasattr(learner, "keep_target") or (hasattr(learner, "weights") and hasattr(learner, "train"))):
        raise ConfigError(f"{stage} takes a Learner first, not {given}")
    return learner
