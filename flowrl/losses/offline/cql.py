"""Conservative Q-learning (Kumar et al., 2020)."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.errors import check_count
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.dqn import DQNLoss
from flowrl.losses.td import DISCOUNTED_BEFORE, bootstrap, critics_loss
from flowrl.policies.distributions import pick
from flowrl.policies.network import Module, Outputs, action_values, unroll, unroll_both
from flowrl.visibility import internal


@dataclasses.dataclass(frozen=True, kw_only=True)
class CQLLoss:
    """Conservative Q-learning (Kumar et al., 2020), as a `Loss` for a Q-network or for critics.

    Each row's loss is a TD loss plus `conservative_weight` times the penalty
    `log sum_a exp Q(obs, a) - Q(obs, logged action)`. The metrics are `q`, `td_error_abs` and `penalty`, and the output
    is `td_error`, [T, B].

    For a network that returns `q`, the TD loss is `DQNLoss`, and the sum is over the allowed actions. For Box actions,
    the critics are fitted to the lowest target critic's value of the policy's next action, with no entropy bonus. The
    sum is then estimated from three kinds of actions, each weighted by its density: uniform ones, the policy's, and the
    policy's at the next observation.

    Args:
        gamma: The discount. It applies only to batches without the field `discount`.
        conservative_weight: The weight of the penalty.
        action_samples: For Box actions, how many actions of each kind are drawn for each row.

    Raises:
        ConfigError: `action_samples` is not a positive integer.
    """

    gamma: float = 0.99
    conservative_weight: float = 1.0
    action_samples: int = 4

    def __post_init__(self) -> None:
        check_count("CQLLoss", "action_samples", self.action_samples)

    @property
    @internal
    def fixed_settings(self) -> dict[str, str]:
        return DISCOUNTED_BEFORE | {"action_samples": "it sets the shape of arrays"}

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        now, later = unroll_both(model, batch, training=True)
        if now.q is None:
            (td_loss, metrics, outputs), penalty = self._for_boxes(model, batch, context, now, later)
        else:
            td_loss, metrics, outputs = DQNLoss(gamma=self.gamma)(model, batch, context)
            penalty = jax.nn.logsumexp(now.q, axis=-1) - pick(now.q, batch.action)
        return td_loss + self.conservative_weight * penalty, {**metrics, "penalty": penalty}, outputs

    def _for_boxes(
        self, model: Module, batch: Batch, context: LossContext, now: Outputs, later: Outputs
    ) -> tuple[LossResult, jax.Array]:
        length, columns, entries = batch.action.shape
        noise = jnp.moveaxis(context.normal((length, columns, 3, self.action_samples, entries)), (2, 3), (0, 1))
        uniform = jax.scipy.special.erf(noise[0] / math.sqrt(2)), jnp.full(noise.shape[1:-1], -entries * math.log(2))
        drawn = (
            uniform,
            jax.vmap(now.distribution.from_normal)(noise[1]),
            jax.vmap(later.distribution.from_normal)(noise[2]),
        )
        actions, log_density = (jax.lax.stop_gradient(jnp.concatenate(parts)) for parts in zip(*drawn, strict=True))
        target = unroll(context.target, batch, slice(1, None))
        next_values = action_values(context.target, target, actions[-1], training=False).min(axis=-1)
        q = action_values(model, now, batch.action, training=True)
        # The draws are stacked along time, so that each critic values them all in one pass.
        repeated = Outputs(features=jax.tree.map(lambda leaf: jnp.concatenate([leaf] * len(actions)), now.features))
        others = action_values(model, repeated, actions.reshape(-1, columns, entries), training=False)
        soft_maximum = jax.nn.logsumexp(others.reshape(-1, *q.shape) - log_density[..., None], axis=0)
        penalty = (soft_maximum - math.log(len(actions)) - q).sum(axis=-1)
        return critics_loss(batch, q, bootstrap(batch, next_values, self.gamma)), penalty
