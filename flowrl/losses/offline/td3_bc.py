"""TD3 with behaviour cloning (Fujimoto and Gu, 2021)."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.context import LossContext, LossResult
from flowrl.policies.network import Module, action_values, unroll


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3BCActorLoss:
    """mean((action - logged action) ** 2) - q_weight * Q / mean(|Q|). Train only the actor with it.

    Q is the first critic's value of the actor's action. Its mean size is over the batch and has no gradient, so
    the balance of the two terms does not depend on the scale of the rewards. `q_weight` is the paper's alpha.
    """

    q_weight: float = 2.5

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        outputs = unroll(model, batch, training=True)
        action = outputs.distribution.mode()
        q = action_values(model, outputs, action, training=False)[..., 0]
        size = context.mean(jnp.abs(jax.lax.stop_gradient(q)), batch.valid) + 1e-8
        error = ((action - batch.action) ** 2).mean(axis=-1)
        return error - self.q_weight * q / size, {"cloning_loss": error}, {}
