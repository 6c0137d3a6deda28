"""Lets a stage treat a `Learner`, a `PolicyStore` and `LearnerActors` alike.

It goes by what an object has, so that fakes will do, and so that stages load no JAX.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, TypeAlias

from flowrl.dataflow.actors import ActorGroup
from flowrl.dataflow.context import Context
from flowrl.errors import ConfigError

if TYPE_CHECKING:
    from flowrl.learning.learner import Learner
    from flowrl.learning.store import PolicyStore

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
    lend = getattr(type(learner), "training", None)
    return contextlib.nullcontext(learner) if lend is None else lend(learner, policy, context)


def maths_of(learner: Any, policy: str, context: Context) -> tuple[Any, Any] | None:
    """What computes a policy's loss, and its weights. None if that policy is not being trained."""
    find = getattr(type(learner), "maths_of", None)
    return (learner, context.weights(learner)) if find is None else find(learner, policy, context)


def send_weights(learner: Any, workers: ActorGroup) -> None:
    """Publishes a learner's weights, or those of a store's policies that have changed."""
    if hasattr(learner, "publish"):
        learner.publish(workers)
    else:
        workers.publish(learner.weights_key, learner.weights())
