"""Behaviour cloning, and cloning that favours the better actions: MARWIL (Wang et al., 2018)."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.errors import ConfigError
from flowrl.losses.context import LossContext, LossResult
from flowrl.policies.distributions import Categorical, Deterministic, Gaussian, SquashedGaussian
from flowrl.policies.network import Module, Outputs, unroll

SQUASHED_LIMIT = 0.999
"""A tanh reaches its bound only at infinity, so an action on a bound is cloned as one this near to it."""

MIN_LOG_STD = -5.0
"""Logs of a deterministic controller would drive a Gaussian's deviation to 0, and its gradients to infinity."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class BCLoss:
    """Behaviour cloning's `Loss`, which is minus the log-probability of each row's logged action.

    If the network has no distribution, its `q` values count as logits. A `Deterministic` policy gets the mean squared
    error instead. To keep the loss finite, a Gaussian's deviation counts as at least exp(-5) of half the action's
    range, and for a `SquashedGaussian`, an action on a bound counts as 0.999 of that bound.

    Raises:
        ConfigError: The loss is called on a network that returns neither `distribution` nor `q`.
    """

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        return cloning_error(unroll(model, batch, training=True), batch.action), {}, {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MARWILLoss:
    """MARWIL's `Loss` (Wang et al., 2018): `BCLoss` with a higher weight for actions that a higher return followed.

    A row's weight is `min(exp(beta * A / rms(A)), max_weight)`, where `A = return_to_go - V(obs)`, and the root mean
    square is over the batch. V is fitted to the field `return_to_go`, which `ReadDataset` gives, by half the squared
    error. The metrics are `cloning_loss`, `value_loss` and `advantage_weight`.

    Args:
        beta: How strongly a higher return is favoured. With 0, the policy's part of the loss is plain cloning.
        max_weight: The largest weight of one row.
        value_weight: The weight of the value loss.

    Raises:
        ConfigError: The loss is called on a network that returns no `value`.
    """

    beta: float = 1.0
    max_weight: float = 20.0
    value_weight: float = 1.0

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        outputs = unroll(model, batch, training=True)
        advantage = jnp.where(batch.valid, batch.return_to_go - value_of(outputs), 0)
        size = jnp.sqrt(context.mean(jax.lax.stop_gradient(advantage) ** 2, batch.valid)) + 1e-8
        weight = advantage_weight(advantage / size, self.beta, self.max_weight)
        error, value_loss = cloning_error(outputs, batch.action), 0.5 * advantage**2
        metrics = {"cloning_loss": error, "value_loss": value_loss, "advantage_weight": weight}
        return weight * error + self.value_weight * value_loss, metrics, {}


def cloning_error(outputs: Outputs, action: jax.Array) -> jax.Array:
    """How unlikely the policy finds each row's action, [T, B]."""
    distribution = outputs.distribution
    if distribution is None:
        if outputs.q is None:
            raise ConfigError("to be cloned into, a network must return Outputs(distribution=...) or Outputs(q=...)")
        distribution = Categorical(outputs.q)
    if isinstance(distribution, Deterministic):
        return jnp.mean((distribution.mode() - action) ** 2, axis=-1)
    if type(distribution) is SquashedGaussian:
        action = jnp.clip(action, -SQUASHED_LIMIT, SQUASHED_LIMIT)
        distribution = SquashedGaussian(distribution.inner.mean, jnp.maximum(distribution.inner.log_std, MIN_LOG_STD))
    elif type(distribution) is Gaussian:
        distribution = Gaussian(distribution.mean, jnp.maximum(distribution.log_std, MIN_LOG_STD))
    return jnp.negative(distribution.log_prob(action))


def advantage_weight(advantage: jax.Array, beta: float, max_weight: float) -> jax.Array:
    """min(exp(beta * advantage), max_weight), with no gradient. The cap comes first, so that nothing overflows."""
    weight: jax.Array = jax.lax.stop_gradient(jnp.exp(jnp.minimum(beta * advantage, jnp.log(max_weight))))
    return weight


def value_of(outputs: Outputs) -> jax.Array:
    """The state's value, which not every network has."""
    if outputs.value is None:
        raise ConfigError("this loss needs a network that returns Outputs(value=...)")
    value: jax.Array = outputs.value
    return value
