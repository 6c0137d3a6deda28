"""How stages tell what stands for many policies from a single learner. It loads no JAX."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from flowrl.dataflow.context import Context

if TYPE_CHECKING:
    from flowrl.learning.handle import LearnerHandle
    from flowrl.learning.learner import Learner
    from flowrl.policies.weights import Weights


class LearnerByPolicy:
    """Has a learner for each of its trainable policies: a store on the driver, or learner actors on themselves."""

    def _lend(self, policy: str, context: Context) -> contextlib.AbstractContextManager[Learner | None]:
        """Lends a policy's learner to a stage, or None if that policy is not being trained."""
        raise NotImplementedError


class LossByPolicy:
    """Has a loss for each of its trainable policies: a store, on the driver or as workers see it."""

    def _loss_of(self, policy: str, context: Context) -> tuple[LearnerHandle, Weights] | None:
        """What computes a policy's loss, and its current weights. None if it is not being trained."""
        raise NotImplementedError
