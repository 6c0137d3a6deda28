"""Lets a stage treat a `Learner`, a `PolicyStore` and `LearnerActors` alike.

A single learner is whatever has a learner's methods, so that fakes will do, and so that stages load no JAX.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.context import Context
from flowrl.errors import ConfigError
from flowrl.learning.by_policy import LearnerByPolicy, LossByPolicy

if TYPE_CHECKING:
    from flowrl.learning.learner import Learner
    from flowrl.learning.store.policy_store import PolicyStore

Trainable: TypeAlias = "Learner | PolicyStore"


def as_learner(step: object, learner: Any) -> Any:
    """Checks a stage's first argument."""
    if not (hasattr(learner, "keep_target") or (hasattr(learner, "weights") and hasattr(learner, "train"))):
        raise ConfigError(f"{type(step).__name__} takes a Learner first, not {type(learner).__name__}")
    return learner


def as_local_learner(step: object, learner: Any) -> Any:
    """The same, for a stage that reads the weights on the driver."""
    if isinstance(learner, ActorGroup):
        raise ConfigError(f"{type(step).__name__} takes the PolicyStore first, not its {type(learner).__name__}")
    return as_learner(step, learner)


def training(learner: Any, policy: str, context: Context) -> contextlib.AbstractContextManager[Learner | None]:
    """Lends the learner for a policy's items, or None if that policy is not being trained."""
    return learner._lend(policy, context) if isinstance(learner, LearnerByPolicy) else contextlib.nullcontext(learner)


def maths_of(learner: Any, policy: str, context: Context) -> tuple[Any, Any] | None:
    """What computes a policy's loss, and its weights. None if that policy is not being trained."""
    if isinstance(learner, LossByPolicy):
        return learner._loss_of(policy, context)
    return learner, context.weights(learner)


def send_weights(learner: Any, workers: ActorGroup) -> None:
    """Publishes a learner's weights, or those of a store's policies that have changed."""
    if isinstance(learner, LearnerByPolicy):
        cast("PolicyStore", learner).publish(workers)
    else:
        workers.publish(learner.weights_key, learner.weights())
