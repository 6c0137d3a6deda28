"""Asynchronous PPO, as in IMPACT (Luo et al., 2020)."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.ppo import clipped_surrogate
from flowrl.losses.returns import vtrace
from flowrl.policies.network import Module, unroll
from flowrl.policies.weights import Params
from flowrl.trees import Tree
from flowrl.visibility import internal

KL_WEIGHT_RANGE = (1e-4, 100.0)
"""Keeps the adaptive weight where it can come back from within a few dozen updates."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class APPOLoss:
    """PPO's clipped objective around a target network (Luo et al., 2020), as a `Loss`.

    Let w be the worker's policy and t the target network's. V-trace corrects the advantages from w to t, and the ratio
    that is clipped is `min(w / t, max_target_ratio) * (current / w)`. The loss adds the penalty `KL(t || current)`. The
    penalty's weight grows by half after an update whose KL is over twice `kl_target`, and halves after an update whose
    KL is under half of `kl_target`.

    The batch needs `log_prob`, and the plan needs `UpdateTargetNetwork`. The metrics are those of `PPOLoss`, with the
    exact `kl` from the target network, and `kl_weight`.

    Args:
        gamma: The discount.
        gae_lambda: Below 1, it shortens V-trace's traces.
        clip: How far the ratio may move from 1 before the objective is clipped.
        max_target_ratio: The upper limit on w / t.
        value_weight: The weight of the value loss.
        entropy_weight: The weight of the entropy bonus.
        kl_weight: The initial weight of the KL penalty.
        kl_target: The KL that the weight adapts to reach. With None, the weight is fixed.
        standardize: Whether the advantages are standardized over the batch.
    """

    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    max_target_ratio: float = 2.0
    value_weight: float = 0.5
    entropy_weight: float = 0.0
    kl_weight: float = 0.2
    kl_target: float | None = 0.01
    standardize: bool = True

    @property
    def variables(self) -> dict[str, float]:
        """The initial `kl_weight`, by name, or an empty dict if the weight does not adapt."""
        return {"kl_weight": self.kl_weight} if self.kl_target is not None and self.kl_weight else {}

    @property
    @internal
    def fixed_settings(self) -> dict[str, str]:
        if not self.kl_weight:
            return {"kl_target": "kl_weight is 0"}
        return {"kl_weight": "it adapts to kl_target; set that to None"} if self.variables else {}

    def adapt(self, variables: Params, metrics: Params) -> dict[str, Tree]:
        """Returns the next `kl_weight`, by name, from the current `variables` and the last update's mean `metrics`."""
        assert self.kl_target is not None
        kl = metrics["kl"]
        factor = jnp.where(kl > 2 * self.kl_target, 1.5, jnp.where(kl < self.kl_target / 2, 0.5, 1.0))
        return {"kl_weight": jnp.clip(variables["kl_weight"] * factor, *KL_WEIGHT_RANGE)}

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        every = unroll(model, batch, slice(None))
        values, current = every.value, jax.tree.map(lambda leaf: leaf[:-1], every.distribution)
        target = unroll(context.target, batch).distribution
        target_over_worker = jnp.where(batch.valid, target.log_prob(batch.action) - batch.log_prob, 0)
        current_over_worker = jnp.where(batch.valid, current.log_prob(batch.action) - batch.log_prob, 0)
        frozen = jax.lax.stop_gradient(values)
        targets, advantages = vtrace(batch, frozen, target_over_worker, gamma=self.gamma, gae_lambda=self.gae_lambda)
        if self.standardize:
            # The mean comes off in proportion to each row's V-trace weight. Taken off evenly, it would give
            # the actions that the target would never take an advantage, with no correction.
            weights = jnp.minimum(jnp.exp(target_over_worker), 1)
            baseline = context.mean(advantages, batch.valid) / (context.mean(weights, batch.valid) + 1e-8)
            advantages = context.standardize(advantages - weights * baseline, batch.valid)
        ratio = jnp.exp(jnp.minimum(-target_over_worker, jnp.log(self.max_target_ratio)) + current_over_worker)
        kl_weight = context.variables.get("kl_weight", self.kl_weight)
        metrics = {
            "policy_loss": clipped_surrogate(ratio, advantages, self.clip),
            "value_loss": 0.5 * (values[:-1] - targets) ** 2,
            "entropy": current.entropy(),
            "kl": target.kl(current),
            "kl_weight": jnp.asarray(kl_weight),
            "clip_fraction": jnp.abs(ratio - 1) > self.clip,
        }
        per_row = metrics["policy_loss"] + self.value_weight * metrics["value_loss"] + kl_weight * metrics["kl"]
        return per_row - self.entropy_weight * metrics["entropy"], metrics, {}
