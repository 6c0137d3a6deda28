"""Proximal policy optimization (Schulman et al., 2017)."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.returns import gae
from flowrl.policies.network import Module, unroll


@dataclasses.dataclass(frozen=True, kw_only=True)
class GAE:
    """A learner's `prepare`: adds `advantage` and `value_target` to a batch, from the values before its epochs."""

    gamma: float = 0.99
    gae_lambda: float = 0.95
    standardize: bool = True

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> dict[str, jax.Array]:
        targets, advantages = gae(
            batch, unroll(model, batch, slice(None)).value, gamma=self.gamma, gae_lambda=self.gae_lambda
        )
        if self.standardize:
            advantages = context.standardize(advantages, batch.valid)
        return {"advantage": advantages, "value_target": targets}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOLoss:
    """-min(r A, clip(r, 1 - clip, 1 + clip) A) + value_weight (V - target)^2 / 2 - entropy_weight H.

    r is the ratio of the action's probability now to that when it was taken. It needs the fields of `GAE`.
    """

    clip: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.0

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        outputs = unroll(model, batch)
        log_ratio = jnp.where(batch.valid, outputs.distribution.log_prob(batch.action) - batch.log_prob, 0)
        ratio = jnp.exp(log_ratio)
        metrics = {
            "policy_loss": clipped_surrogate(ratio, batch.advantage, self.clip),
            "value_loss": 0.5 * (outputs.value - batch.value_target) ** 2,
            "entropy": outputs.distribution.entropy(),
            "kl": ratio - 1 - log_ratio,
            "clip_fraction": jnp.abs(ratio - 1) > self.clip,
        }
        per_row = metrics["policy_loss"] + self.value_weight * metrics["value_loss"]
        return per_row - self.entropy_weight * metrics["entropy"], metrics, {}


def clipped_surrogate(ratio: jax.Array, advantages: jax.Array, clip: float) -> jax.Array:
    """PPO's objective, as a loss."""
    return -jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - clip, 1 + clip) * advantages)
