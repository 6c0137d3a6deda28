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
    """The actor's `Loss` in TD3+BC (Fujimoto and Gu, 2021). Train only the network's `actor` with this loss.

    Each row's loss is `mean((action - logged action)^2) - q_weight * Q / mean(|Q|)`, where Q is the first critic's
    value of the actor's action. The mean of `|Q|` is over the batch and passes no gradient, so the balance of the two
    terms does not depend on the scale of the rewards. The metric is `cloning_loss`.

    Args:
        q_weight: The weight of the critic's value, which is the paper's alpha. 0 is plain cloning.
    """

    q_weight: float = 2.5

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        outputs = unroll(model, batch, training=True)
        action = outputs.distribution.mode()
        q = action_values(model, outputs, action, training=False)[..., 0]
        size = context.mean(jnp.abs(jax.lax.stop_gradient(q)), batch.valid) + 1e-8
        error = ((action - batch.action) ** 2).mean(axis=-1)
        return error - self.q_weight * q / size, {"cloning_loss": error}, {}
