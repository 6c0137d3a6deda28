"""The plain policy gradient (Williams, 1992; Mnih et al., 2016), and IMPALA's (Espeholt et al., 2018)."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.returns import vtrace
from flowrl.policies.network import Module, Outputs, unroll


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Terms:
    value_weight: float = 0.5
    entropy_weight: float = 0.0

    def _result(self, outputs: Outputs, log_prob: jax.Array, advantages: jax.Array, targets: jax.Array) -> LossResult:
        metrics = {
            "policy_loss": -log_prob * advantages,
            "value_loss": 0.5 * (outputs.value - targets) ** 2,
            "entropy": outputs.distribution.entropy(),
        }
        per_row = metrics["policy_loss"] + self.value_weight * metrics["value_loss"]
        return per_row - self.entropy_weight * metrics["entropy"], metrics, {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyGradientLoss(_Terms):
    """The plain policy gradient with a baseline (Williams, 1992; Mnih et al., 2016), as a `Loss`.

    Each row's loss is `-A log p(action) + value_weight (V - target)^2 / 2 - entropy_weight H`, where A is the
    advantage, V is the network's value, and H is the policy's entropy. The batch needs the fields that `GAE` adds. The
    metrics are `policy_loss`, `value_loss` and `entropy`.

    Args:
        value_weight: The weight of the value loss.
        entropy_weight: The weight of the entropy bonus.
    """

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        outputs = unroll(model, batch)
        return self._result(outputs, outputs.distribution.log_prob(batch.action), batch.advantage, batch.value_target)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IMPALALoss(_Terms):
    """IMPALA's `Loss` (Espeholt et al., 2018): `PolicyGradientLoss` with the advantages and targets of `vtrace`.

    V-trace corrects from the worker's policy, which the batch's `log_prob` records, to the current policy. The metrics
    are `policy_loss`, `value_loss`, `entropy` and `kl`.

    Args:
        value_weight: The weight of the value loss.
        entropy_weight: The weight of the entropy bonus.
        gamma: The discount.
        gae_lambda: Below 1, it shortens V-trace's traces.
        max_rho: The upper limit on the probability ratio that weights each TD error.
        max_c: The upper limit on the probability ratio that carries later errors back.
    """

    gamma: float = 0.99
    gae_lambda: float = 1.0
    max_rho: float = 1.0
    max_c: float = 1.0

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        every = unroll(model, batch, slice(None))
        outputs = jax.tree.map(lambda leaf: leaf[:-1], every)
        log_prob = outputs.distribution.log_prob(batch.action)
        values, log_ratios = jax.lax.stop_gradient((every.value, jnp.where(batch.valid, log_prob - batch.log_prob, 0)))
        targets, advantages = vtrace(
            batch,
            values,
            log_ratios,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            max_rho=self.max_rho,
            max_c=self.max_c,
        )
        per_row, metrics, _ = self._result(outputs, log_prob, advantages, targets)
        return per_row, {**metrics, "kl": jnp.exp(log_ratios) - 1 - log_ratios}, {}
