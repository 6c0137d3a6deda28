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
    """A learner's `prepare` that adds the fields `advantage` and `value_target`, both [T, B], to a batch.

    They come from `gae`, with the network's values before the batch's first update.

    Args:
        gamma: The discount.
        gae_lambda: 0 gives one-step targets, and 1 gives whole returns.
        standardize: Whether the advantages are brought to mean 0 and deviation 1 over the batch.
    """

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
    """PPO's clipped objective (Schulman et al., 2017), as a `Loss`.

    Each row's loss is `-min(r A, clip(r, 1 - clip, 1 + clip) A) + value_weight (V - target)^2 / 2 - entropy_weight H`.
    Here r is the action's current probability divided by its probability when it was taken, A is the advantage, V is
    the network's value, and H is the policy's entropy. The batch needs `log_prob` and the fields that `GAE` adds. The
    metrics are `policy_loss`, `value_loss`, `entropy`, `kl` and `clip_fraction`.

    Args:
        clip: How far r may move from 1 before the objective is clipped.
        value_weight: The weight of the value loss.
        entropy_weight: The weight of the entropy bonus.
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
