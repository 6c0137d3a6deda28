"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import optax

from flowrl.batch import Batch
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.td import DISCOUNTED_BEFORE, bootstrap, squash, unsquash, weighted
from flowrl.policies.distributions import MASKED_LOGIT, pick
from flowrl.policies.network import Module, unroll, unroll_both
from flowrl.visibility import internal


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNLoss:
    """The Huber loss of reward + discount * Q_target(next, best action) - Q(obs, action).

    With `double`, the online network picks the best action. With `rescale_values`, the network's outputs
    stand for h(Q), roughly the signed square root, so that rewards of any size need no clipping (Pohlen et
    al., 2018). Rows are weighted by the batch's `importance_weight`, if it has one. `gamma` applies only to
    batches without the `discount` of `NStepReturns`. It outputs `td_error`.
    """

    gamma: float = 0.99
    double: bool = True
    rescale_values: bool = False
    huber_delta: float = 1.0

    @property
    @internal
    def fixed_settings(self) -> dict[str, str]:
        return DISCOUNTED_BEFORE

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        now, later = unroll_both(model, batch, training=True)
        next_q = unroll(context.target, batch, slice(1, None)).q
        next_values = pick(next_q, jnp.argmax(later.q if self.double else next_q, axis=-1))
        next_values = jnp.where(next_values == MASKED_LOGIT, 0, next_values)  # A final observation may allow nothing.
        if self.rescale_values:
            targets = squash(bootstrap(batch, unsquash(next_values), self.gamma))
        else:
            targets = bootstrap(batch, next_values, self.gamma)
        q = pick(now.q, batch.action)
        td_error = jnp.where(batch.valid, targets - q, 0)
        per_row = weighted(batch, optax.huber_loss(td_error, delta=self.huber_delta))
        metrics = {"q": unsquash(q) if self.rescale_values else q, "td_error_abs": jnp.abs(td_error)}
        return per_row, metrics, {"td_error": td_error}
