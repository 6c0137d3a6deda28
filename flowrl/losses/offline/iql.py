"""Implicit Q-learning (Kostrikov et al., 2022)."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.offline.cloning import advantage_weight, cloning_error, value_of
from flowrl.losses.td import DISCOUNTED_BEFORE, bootstrap, critics_loss
from flowrl.policies.distributions import Categorical, pick
from flowrl.policies.network import Module, Outputs, action_values, unroll, unroll_both
from flowrl.visibility import internal


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQLLoss:
    """Implicit Q-learning (Kostrikov et al., 2022), as a `Loss` that values only the batch's own actions.

    Let A be the lowest target critic's value of the logged action, minus `V(obs)`. The loss is the sum of three parts:

    - V gets `|expectile - (A < 0)| * A^2`, so it nears that expectile of the logged actions' values.
    - Each critic is fitted to `reward + discount * V(next)`.
    - The policy clones the logged action with the weight `min(exp(beta * A), max_weight)`.

    The network needs a distribution, a value and `action_values`, as `IQLNetwork` has. The metrics are `q`,
    `td_error_abs`, `value`, `value_loss`, `cloning_loss` and `advantage_weight`, and the output is `td_error`, [T, B].

    Args:
        gamma: The discount. It applies only to batches without the field `discount`.
        expectile: How far V leans to the best logged actions. 0.5 gives their mean value.
        beta: How strongly a higher advantage is favoured. With 0, the policy's part is plain cloning.
        max_weight: The largest cloning weight of one row.
    """

    gamma: float = 0.99
    expectile: float = 0.7
    beta: float = 3.0
    max_weight: float = 100.0

    @property
    @internal
    def fixed_settings(self) -> dict[str, str]:
        return DISCOUNTED_BEFORE

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        now, later = unroll_both(model, batch, training=True)
        target = unroll(context.target, batch, training=False)
        target_q = _logged_values(context.target, target, batch, training=False).min(axis=-1)
        advantage = jnp.where(batch.valid, jax.lax.stop_gradient(target_q) - value_of(now), 0)
        value_loss = jnp.where(advantage < 0, 1 - self.expectile, self.expectile) * advantage**2
        q = _logged_values(model, now, batch, training=True)
        critic_loss, metrics, outputs = critics_loss(batch, q, bootstrap(batch, value_of(later), self.gamma))
        weight, error = advantage_weight(advantage, self.beta, self.max_weight), cloning_error(now, batch.action)
        own = {"value": value_of(now), "value_loss": value_loss, "cloning_loss": error, "advantage_weight": weight}
        return critic_loss + value_loss + weight * error, {**metrics, **own}, outputs


def _logged_values(model: Module, outputs: Outputs, batch: Batch, *, training: bool) -> jax.Array:
    """Each critic's value of each row's action, [T, B, critics]."""
    if isinstance(outputs.distribution, Categorical):
        return pick(action_values(model, outputs, training=training), batch.action[..., None])
    return action_values(model, outputs, batch.action, training=training)
