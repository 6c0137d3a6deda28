"""Quantile regression (Dabney et al., 2018), for losses that learn a distribution of returns."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax


def quantile_loss(quantiles: jax.Array, targets: jax.Array, *, kappa: float = 1.0) -> jax.Array:
    """Each quantile's Huber loss, averaged over samples of the distribution (Dabney et al., 2018).

    Quantile i of N stands for tau = (i + 1/2) / N. With u = target - quantile, its loss is
    |tau - [u < 0]| huber(u, kappa) / kappa. No gradient reaches the targets.

    Args:
        quantiles: [..., N], the predictions.
        targets: [..., M], equally likely samples. Each leading axis is that of `quantiles`, or 1 if shared.
        kappa: The error at which the loss turns from quadratic to linear.

    Returns:
        [..., N], the loss of each quantile.

    Raises:
        ValueError: The two do not have the same number of axes.
    """
    if quantiles.ndim != targets.ndim:
        raise ValueError(f"quantiles {quantiles.shape} and targets {targets.shape} must have the same number of axes")
    count = quantiles.shape[-1]
    taus = (jnp.arange(count)[:, None] + 0.5) / count
    errors = jax.lax.stop_gradient(targets)[..., None, :] - quantiles[..., None]
    losses: jax.Array = jnp.where(errors < 0, 1 - taus, taus) * optax.huber_loss(errors, delta=kappa)
    return losses.mean(axis=-1) / kappa
