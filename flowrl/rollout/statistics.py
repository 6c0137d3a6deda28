"""What a policy's normalizers need to know of its fragments."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from flowrl.batch import Batch
from flowrl.device_batch import DeviceBatch
from flowrl.policies.moments import Moments
from flowrl.policies.policy import Policy
from flowrl.trees import Array, named_leaves


class Statistics:
    """Takes one policy's fragments on one worker, in order, since a discounted return runs on across them."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._last_returns: dict[range, Array] = {}

    def of(self, batch: Batch) -> dict[str, Moments]:
        """The moments of the valid rows, under the names in `Policy.moments`."""
        on_device = isinstance(batch, DeviceBatch)
        fields = batch.device_arrays if isinstance(batch, DeviceBatch) else batch
        leaves = {name: leaf for name, leaf in named_leaves(fields["obs"], "obs") if name in self._policy.moments}
        if on_device:
            found, rows = jax.device_get(_mean_and_variance(leaves, fields["valid"])), batch.valid_rows
            moments = {name: Moments(rows, *np.array(pair, np.float64)) for name, pair in found.items()}
        else:
            moments = {name: Moments.of(leaf[:-1][batch.valid]) for name, leaf in leaves.items()}
        if (gamma := self._policy.normalize_rewards_gamma) is not None:
            moments["return"] = Moments.of(self._returns(batch, gamma)[batch.valid])
        return moments

    def _returns(self, batch: Batch, gamma: float) -> Array:
        """At each row, the discounted sum of its episode's rewards so far."""
        carried = np.where(batch.valid, gamma, 1.0) * ~batch.is_first[:-1]
        returns: Array = batch.reward.astype(np.float64)
        end = 0
        for origin in batch.origins:  # One by one, because with many agents a column may continue another.
            own = slice(end, end := end + len(origin.envs))
            last = self._last_returns.get(origin.envs, np.zeros(1))
            for row, factor in zip(returns[:, own], carried[:, own], strict=True):
                row += factor * last
                last = row
            self._last_returns[origin.envs] = last.copy()
        return returns


@jax.jit
def _mean_and_variance(leaves: dict[str, jax.Array], valid: jax.Array) -> dict[str, tuple[jax.Array, jax.Array]]:
    """Over the valid rows. They are taken around one row, so that float32 is enough for values with a large offset."""

    def of(leaf: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, rows = leaf[:-1].astype(jnp.float32), jnp.expand_dims(valid, range(2, leaf.ndim))
        shifted, count = values - values[0, 0], jnp.maximum(valid.sum(), 1)
        mean = jnp.where(rows, shifted, 0).sum((0, 1)) / count
        return mean + values[0, 0], jnp.where(rows, (shifted - mean) ** 2, 0).sum((0, 1)) / count

    return {name: of(leaf) for name, leaf in leaves.items()}
