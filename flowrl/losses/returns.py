"""Value targets and advantages along the columns of a batch."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from flowrl.batch import Batch


def gae(batch: Batch, values: jax.Array, *, gamma: float, gae_lambda: float) -> tuple[jax.Array, jax.Array]:
    """Computes value targets and advantages by generalized advantage estimation (Schulman et al., 2016).

    The advantage is `A_t = d_t + gamma lambda A_{t+1}`, with `d_t = r_t + gamma V_{t+1} - V_t`. A terminated row leaves
    out `V_{t+1}`. A truncated row keeps `V_{t+1}`, but the sum stops there. Filler gets the advantage 0.

    Args:
        batch: Gives `reward`, `terminated`, `truncated` and `valid`, each [T, B].
        values: [T + 1, B], the values of the batch's observations.
        gamma: The discount.
        gae_lambda: 0 gives one-step targets, and 1 gives whole returns.

    Returns:
        The value targets, [T, B], which pass no gradient.
        The advantages, [T, B], which pass no gradient.

    Raises:
        ValueError: `values` is None or has the wrong shape.
    """
    return vtrace(batch, values, jnp.zeros(batch.reward.shape, jnp.float32), gamma=gamma, gae_lambda=gae_lambda)


def vtrace(
    batch: Batch,
    values: jax.Array,
    log_ratios: jax.Array,
    *,
    gamma: float,
    gae_lambda: float = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Computes value targets and policy-gradient advantages by V-trace (Espeholt et al., 2018).

    The target is `v_t = V_t + rho_t d_t + gamma lambda c_t (v_{t+1} - V_{t+1})`, where `d_t` is the TD error, and rho
    and c are the probability ratio cut off at `max_rho` and `max_c`. The advantage is
    `rho_t (d_t + gamma lambda (v_{t+1} - V_{t+1}))`. On-policy the results are those of `gae`, and episode ends and
    filler are treated as in `gae`.

    Args:
        batch: Gives `reward`, `terminated`, `truncated` and `valid`, each [T, B].
        values: [T + 1, B], the values of the batch's observations.
        log_ratios: [T, B], log(target policy / behaviour policy) of the actions taken.
        gamma: The discount.
        gae_lambda: Below 1, it shortens the traces further.
        max_rho: The upper limit on the ratio that weights each TD error.
        max_c: The upper limit on the ratio that carries later errors back.

    Returns:
        The value targets, [T, B], which pass no gradient.
        The advantages, [T, B], which pass no gradient.

    Raises:
        ValueError: `values` is None, or `values` or `log_ratios` has the wrong shape.
    """
    if values is None:
        raise ValueError("advantages need values; the network must return Outputs(value=...)")
    wanted = (batch.length + 1, batch.columns)
    if values.shape != wanted or log_ratios.shape != batch.valid.shape:
        raise ValueError(
            f"values must have the shape {wanted} and log_ratios {batch.valid.shape}, "
            f"not {values.shape} and {log_ratios.shape}"
        )
    ratios = jnp.where(batch.valid, jnp.exp(log_ratios), 0)
    rho, c = jnp.minimum(ratios, max_rho), jnp.minimum(ratios, max_c)
    errors = batch.reward + gamma * jnp.where(batch.terminated, 0, values[1:]) - values[:-1]
    errors = jnp.where(batch.valid, errors, 0)
    decay = jnp.where(batch.terminated | batch.truncated, 0, gamma * gae_lambda)

    def back(later: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        weighted_error, carried = row
        return weighted_error + carried * later, later

    last = jnp.zeros(batch.columns, jnp.result_type(errors, ratios))
    _, later = jax.lax.scan(back, last, (rho * errors, decay * c), reverse=True)
    targets = values[:-1] + rho * errors + decay * c * later
    return jax.lax.stop_gradient(targets), jax.lax.stop_gradient(rho * (errors + decay * later))
