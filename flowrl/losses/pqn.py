"""The parallelised Q-network (Gallici et al., 2025): Q(lambda) with neither replay nor a target network."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.returns import gae
from flowrl.policies.distributions import MASKED_LOGIT, pick
from flowrl.policies.network import Module, unroll


@dataclasses.dataclass(frozen=True, kw_only=True)
class QLambda:
    """A learner's `prepare` that adds Q(lambda) targets to a batch, as the field `value_target`, [T, B].

    The target is `G_t = r_t + gamma ((1 - q_lambda) max Q(obs_{t+1}) + q_lambda G_{t+1})` (Peng and Williams, 1996).
    The maximum is over the allowed actions, with the network's values before the batch's first update. At a time limit
    or the end of a fragment, `G_{t+1}` is `max Q(obs_{t+1})`, and a terminated row gets its reward alone. An exploring
    action does not cut the trace.

    Args:
        gamma: The discount.
        q_lambda: 0 gives one-step targets, and 1 gives whole returns.
    """

    gamma: float = 0.99
    q_lambda: float = 0.95

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> dict[str, jax.Array]:
        best = unroll(model, batch, slice(None), training=False).q.max(axis=-1)
        best = jnp.where(best == MASKED_LOGIT, 0, best)  # A final observation may allow nothing.
        return {"value_target": gae(batch, best, gamma=self.gamma, gae_lambda=self.q_lambda)[0]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PQNLoss:
    """PQN's `Loss` (Gallici et al., 2025), which is `(Q(obs, action) - value_target)^2 / 2` for each row.

    The batch needs the field `value_target`, which `QLambda` adds. The metrics are `q` and `td_error_abs`.
    """

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        q = pick(unroll(model, batch, training=True).q, batch.action)
        error = jnp.where(batch.valid, batch.value_target - q, 0)
        return 0.5 * error**2, {"q": q, "td_error_abs": jnp.abs(error)}, {}
