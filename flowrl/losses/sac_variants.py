"""Other losses for SAC's critics: TQC (Kuznetsov et al., 2020) and CrossQ (Bhatt et al., 2024)."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.errors import ConfigError, check_count
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.quantiles import quantile_loss
from flowrl.losses.td import DISCOUNTED_BEFORE, bootstrap, critics_loss, weighted
from flowrl.policies.network import Module, Outputs, action_values, unroll, unroll_both
from flowrl.visibility import internal


@dataclasses.dataclass(frozen=True, kw_only=True)
class TQCCriticLoss:
    """The critics' `Loss` in TQC (Kuznetsov et al., 2020), for Box actions.

    Each critic's quantiles are fitted to `reward + discount * (z - temperature * log p)`. Here z are the target
    critics' quantiles of the next action, pooled, without the `dropped_quantiles * critics` highest. Each row's loss is
    each critic's mean `quantile_loss`, summed over the critics, times any `importance_weight`. The network's
    `action_values` must return [N, critics * quantiles], critic by critic.

    The metrics are `q` and `td_error_abs`. The output is `td_error`, [T, B]: the mean of the targets minus the mean of
    all the quantiles.

    Args:
        gamma: The discount. It applies only to batches without the field `discount`, which `NStepReturns` adds.
        temperature: The weight of the entropy bonus, unless a `SACActorLoss` in the same learner supplies one.
        quantiles: The number of quantiles that each critic gives.
        dropped_quantiles: How many of the highest pooled quantiles are left out, for each critic.

    Raises:
        ConfigError: No quantile would be left, or the number of the network's values is no multiple of `quantiles`.
    """

    gamma: float = 0.99
    temperature: float = 1.0
    quantiles: int = 25
    dropped_quantiles: int = 2

    def __post_init__(self) -> None:
        check_count("TQCCriticLoss", "quantiles", self.quantiles)
        if check_count("TQCCriticLoss", "dropped_quantiles", self.dropped_quantiles, minimum=0) >= self.quantiles:
            raise ConfigError(
                f"dropped_quantiles is {self.dropped_quantiles}, which leaves none of a critic's {self.quantiles} "
                "quantiles; lower it"
            )

    @property
    @internal
    def fixed_settings(self) -> dict[str, str]:
        return DISCOUNTED_BEFORE | dict.fromkeys(("quantiles", "dropped_quantiles"), "it sets the targets' shape")

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        now, later = unroll_both(model, batch, training=True)
        action, log_prob = later.distribution.from_normal(context.normal(batch.action.shape))
        atoms = self._truncated(action_values(context.target, unroll(context.target, batch, slice(1, None)), action))
        temperature = context.variables.get("temperature", self.temperature)
        targets = bootstrap(batch, atoms - temperature * log_prob[..., None], self.gamma)
        pooled = action_values(model, now, batch.action, training=True)
        losses = quantile_loss(pooled.reshape(*batch.valid.shape, -1, self.quantiles), targets[:, :, None])
        q = pooled.mean(axis=-1)
        td_error = jnp.where(batch.valid, targets.mean(axis=-1) - q, 0)
        metrics = {"q": q, "td_error_abs": jnp.abs(td_error)}
        return weighted(batch, losses.mean(axis=-1).sum(axis=-1)), metrics, {"td_error": td_error}

    def _truncated(self, pooled: jax.Array) -> jax.Array:
        critics, rest = divmod(pooled.shape[-1], self.quantiles)
        if rest:
            raise ConfigError(
                f"quantiles is {self.quantiles}, so action_values must return the shape "
                f"[N, critics * {self.quantiles}], not [N, {pooled.shape[-1]}]"
            )
        return jnp.sort(pooled, axis=-1)[..., : critics * (self.quantiles - self.dropped_quantiles)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossQCriticLoss:
    """The critics' `Loss` in CrossQ (Bhatt et al., 2024), for Box actions.

    This is `SACCriticLoss` without a target network, and has the same metrics and output. The current and the next rows
    pass through the critics as one batch, so that both are normalized by the statistics of their mixture. The targets
    pass no gradient.

    Args:
        gamma: The discount. It applies only to batches without the field `discount`, which `NStepReturns` adds.
        temperature: The weight of the entropy bonus, unless a `SACActorLoss` in the same learner supplies one.
    """

    gamma: float = 0.99
    temperature: float = 1.0

    @property
    @internal
    def fixed_settings(self) -> dict[str, str]:
        return DISCOUNTED_BEFORE

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        policy = unroll(model, batch, slice(1, None), training=False).distribution
        next_action, log_prob = policy.from_normal(context.normal(batch.action.shape))
        observed = jnp.pad(batch.valid, ((0, 1), (0, 0))) | jnp.pad(batch.valid, ((1, 0), (0, 0)))
        features = unroll(model, batch, slice(None), training=True, valid=observed).features
        both = Outputs(features=jax.tree.map(lambda leaf: jnp.concatenate([leaf[:-1], leaf[1:]]), features))
        actions, valid = jnp.concatenate([batch.action, next_action]), jnp.concatenate([batch.valid, batch.valid])
        q, next_q = jnp.split(action_values(model, both, actions, training=True, valid=valid), 2)
        temperature = context.variables.get("temperature", self.temperature)
        return critics_loss(batch, q, bootstrap(batch, next_q.min(axis=-1) - temperature * log_prob, self.gamma))
