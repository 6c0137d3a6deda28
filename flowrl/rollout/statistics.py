"""What a policy's normalizers need to know of its fragments."""

from __future__ import annotations

import numpy as np

from flowrl.batch import Batch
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
        leaves, normalized = named_leaves(batch.obs, "obs"), self._policy.moments
        moments = {name: Moments.of(leaf[:-1][batch.valid]) for name, leaf in leaves if name in normalized}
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
