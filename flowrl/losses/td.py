"""Temporal-difference targets, and what the losses that regress on them share."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.context import LossResult

RESCALING_EPSILON = 1e-3
DISCOUNTED_BEFORE = {"gamma": "NStepReturns has discounted the rows by the time that they are replayed"}
"""The `fixed_settings` of a loss that learns from replay."""


def bootstrap(batch: Batch, next_values: jax.Array, gamma: float) -> jax.Array:
    """Each row's reward plus its discounted later value, with no gradient. `next_values` are those of `obs[1:]`.

    They are [T, B, ...], and further axes, such as one of quantiles, are kept. `gamma` applies only to batches
    without the `discount` of `NStepReturns`.
    """
    further = range(2, next_values.ndim)
    if "steps" in batch:  # An n-step row's successor is further down its column.
        rows = jnp.arange(batch.length)[:, None] + batch.steps - 1
        next_values = jnp.take_along_axis(next_values, jnp.expand_dims(rows, further), axis=0, mode="clip")
    discount = batch.discount if "discount" in batch else jnp.where(batch.terminated, 0, gamma)
    reward, discount = jnp.expand_dims(batch.reward, further), jnp.expand_dims(discount, further)
    targets: jax.Array = reward + jnp.where(discount > 0, discount * next_values, 0)
    return jax.lax.stop_gradient(targets)


def weighted(batch: Batch, per_row: jax.Array) -> jax.Array:
    """Applies a prioritized sample's `importance_weight`."""
    return per_row * batch.importance_weight if "importance_weight" in batch else per_row


def critics_loss(batch: Batch, q: jax.Array, targets: jax.Array) -> LossResult:
    """Half the squared error of `q`, [T, B, critics], summed over the critics. `td_error` is the first's."""
    errors = jnp.where(batch.valid[..., None], targets[..., None] - q, 0)
    metrics = {"q": q.mean(axis=-1), "td_error_abs": jnp.abs(errors).mean(axis=-1)}
    return weighted(batch, 0.5 * (errors**2).sum(axis=-1)), metrics, {"td_error": errors[..., 0]}


def squash(values: jax.Array) -> jax.Array:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + x / 1000 (Pohlen et al., 2018)."""
    return values / (jnp.sqrt(jnp.abs(values) + 1) + 1) + RESCALING_EPSILON * values


def unsquash(values: jax.Array) -> jax.Array:
    """The inverse of `squash`, arranged so that float32 loses no digits near 0."""
    slope = 1 + 2 * RESCALING_EPSILON
    root = 2 * jnp.abs(values) / (slope + jnp.sqrt(slope**2 + 4 * RESCALING_EPSILON * jnp.abs(values)))
    return jnp.sign(values) * root * (root + 2)
