"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import optax

from flowrl.batch import Batch
from flowrl.errors import ConfigError
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.quantiles import quantile_loss
from flowrl.losses.td import DISCOUNTED_BEFORE, bootstrap, squash, unsquash, weighted
from flowrl.policies.distributions import MASKED_LOGIT, pick
from flowrl.policies.network import Module, Outputs, unroll, unroll_both
from flowrl.visibility import internal


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNLoss:
    """Deep Q-learning (Mnih et al., 2015), as a `Loss`.

    Each row's loss is the Huber loss of the TD error, which is
    `reward + discount * Q_target(next, best action) - Q(obs, action)`. The loss is multiplied by the batch's
    `importance_weight` if there is one. The plan needs `UpdateTargetNetwork`. The metrics are `q` and `td_error_abs`,
    and the output is `td_error`, [T, B].

    If the network returns `quantiles`, the loss is instead the `quantile_loss` of the action's quantiles, against the
    reward plus the discounted quantiles of the best next action (Dabney et al., 2018). Unlike the paper, it takes the
    mean over the quantiles and not the sum, so that `max_gradient_norm` keeps its scale. `td_error` is then the error
    of the quantiles' mean. A network of your own gets this loss by returning
    `Outputs(q=quantiles.mean(axis=-1), quantiles=quantiles)`, with `quantiles` of the shape [N, actions, quantiles].

    Args:
        gamma: The discount. It applies only to batches without the field `discount`, which `NStepReturns` adds.
        double: Whether the online network picks the best next action (van Hasselt et al., 2016).
        rescale_values: Whether the network's outputs stand for h(Q), roughly the signed square root, so that rewards of
            any size need no clipping (Pohlen et al., 2018). The metric `q` stays in the env's units, and the errors are
            in rescaled units.
        huber_delta: The error at which the loss turns from quadratic to linear.

    Raises:
        ConfigError: The loss is called on `quantiles` of the wrong shape, or on any with `rescale_values`.
    """

    gamma: float = 0.99
    double: bool = True
    rescale_values: bool = False
    huber_delta: float = 1.0

    @property
    @internal
    def fixed_settings(self) -> dict[str, str]:
        return DISCOUNTED_BEFORE

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        now, later = unroll_both(model, batch, training=True)
        target = unroll(context.target, batch, slice(1, None))
        best = jnp.argmax(later.q if self.double else target.q, axis=-1)
        next_values = pick(target.q, best)
        stuck = next_values == MASKED_LOGIT  # A final observation may allow nothing.
        next_values = jnp.where(stuck, 0, next_values)
        if self.rescale_values:
            targets = squash(bootstrap(batch, unsquash(next_values), self.gamma))
        else:
            targets = bootstrap(batch, next_values, self.gamma)
        q = pick(now.q, batch.action)
        td_error = jnp.where(batch.valid, targets - q, 0)
        if now.quantiles is None:
            per_row = optax.huber_loss(td_error, delta=self.huber_delta)
        elif self.rescale_values:
            raise ConfigError("quantiles cannot be learned with rescale_values, because their mean would not be Q")
        else:
            samples = bootstrap(batch, jnp.where(stuck[..., None], 0, _quantiles_of(target, best)), self.gamma)
            per_row = quantile_loss(_quantiles_of(now, batch.action), samples, kappa=self.huber_delta).mean(axis=-1)
        metrics = {"q": unsquash(q) if self.rescale_values else q, "td_error_abs": jnp.abs(td_error)}
        return weighted(batch, per_row), metrics, {"td_error": td_error}


def _quantiles_of(outputs: Outputs, action: jax.Array) -> jax.Array:
    """[T, B, quantiles]."""
    if outputs.quantiles.shape[:-1] != outputs.q.shape:
        shape = ", ".join(map(str, outputs.quantiles.shape[2:]))
        raise ConfigError(f"a network's quantiles must have the shape [N, actions, quantiles], not [N, {shape}]")
    return pick(outputs.quantiles.swapaxes(-1, -2), action[..., None])
