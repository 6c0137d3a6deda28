"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from flowrl.batch import Batch
from flowrl.losses.context import LossContext, LossResult
from flowrl.policies.distributions import pick
from flowrl.policies.network import unroll


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNLoss:
    """The Huber loss of reward + discount * Q_target(next, best action) - Q(obs, action).

    With `double`, the online network picks the best action. Rows are weighted by the batch's
    `importance_weight`, if it has one. `gamma` applies only to batches without the `discount` of
    `NStepReturns`. It outputs `td_error`.
    """

    gamma: float = 0.99
    double: bool = True
    huber_delta: float = 1.0

    def __call__(self, model: Any, batch: Batch, context: LossContext) -> LossResult:
        successors = slice(1, None)
        next_q = unroll(context.target, batch, successors).q
        best = jnp.argmax(unroll(model, batch, successors).q if self.double else next_q, axis=-1)
        targets = jax.lax.stop_gradient(bootstrap(batch, pick(next_q, best), self.gamma))
        q = pick(unroll(model, batch).q, batch.action)
        td_error = jnp.where(batch.valid, targets - q, 0)
        per_row = optax.huber_loss(td_error, delta=self.huber_delta)
        if "importance_weight" in batch:
            per_row = per_row * batch.importance_weight
        return per_row, {"q": q, "td_error_abs": jnp.abs(td_error)}, {"td_error": td_error}


def bootstrap(batch: Batch, next_values: jax.Array, gamma: float) -> jax.Array:
    """Each row's reward plus its discounted later value. `next_values` are those of `obs[1:]`."""
    if "steps" in batch:  # An n-step row's successor is further down its column.
        rows = jnp.arange(batch.length)[:, None] + batch.steps - 1
        next_values = jnp.take_along_axis(next_values, rows, axis=0, mode="clip")
    discount = batch.discount if "discount" in batch else jnp.where(batch.terminated, 0, gamma)
    targets: jax.Array = batch.reward + jnp.where(discount > 0, discount * next_values, 0)
    return targets
