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
    """Minus the log-probability of the logged action.

    A network's `q` counts as logits if it has no distribution. A `Deterministic` policy gets the squared error.
    """

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        return cloning_error(unroll(model, batch, training=True), batch.action), {}, {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MARWILLoss:
    """Cloning with the weight min(exp(beta * A / rms(A)), max_weight), where A = return_to_go - V(obs).

    The root mean square is over the batch. V is fitted to `return_to_go`, which `ReadDataset` gives, with half the
    squared error times `value_weight`. With a `beta` of 0 the policy's part is plain cloning.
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
