"""Finished episodes."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Episode(NamedTuple):
    """One finished episode.

    Attributes:
        total_reward: Its return: the env's own rewards, summed without discount.
        length: Its env steps.
        worker: The worker that ran it.
        env: The env's index on that worker.
        info: The chosen keys of its last step's `info`.
        seats: With many agents, each one's name, policy and return. `total_reward` is then the sum over the
            agents of trainable policies, or over all if there were none.
    """

    total_reward: float
    length: int
    worker: int = 0
    env: int = 0
    info: Mapping[str, Any] = {}
    seats: tuple[tuple[str, str, float], ...] = ()


class EpisodeTracker:
    """Adds up returns and lengths across fragments, with no Python work for each row."""

    def __init__(self, worker: int, count: int) -> None:
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, np.int64)
        self.infos: list[deque[Mapping[str, Any]]] = [deque() for _ in range(count)]
        self._worker = worker

    def update(
        self, reward: NDArray[Any], ended: NDArray[np.bool_], valid: NDArray[np.bool_], dropped: NDArray[np.bool_]
    ) -> list[Episode]:
        """Takes a fragment, and returns the episodes that ended in it, in the order of their ends.

        A `dropped` row forgets the episode in progress.
        """
        returns = self.returns + np.cumsum(reward, axis=0)
        lengths = self.lengths + np.cumsum(valid, axis=0)
        counted_return, counted_length = [0.0] * len(self.infos), [0] * len(self.infos)
        episodes = []
        at = np.nonzero(ended | dropped)
        ends = zip(at[1].tolist(), ended[at].tolist(), returns[at].tolist(), lengths[at].tolist(), strict=True)
        for env, whole, total, length in ends:
            if whole:
                info = self.infos[env].popleft() if self.infos[env] else {}
                own_return, own_length = total - counted_return[env], length - counted_length[env]
                episodes.append(Episode(own_return, own_length, self._worker, env, info))
            counted_return[env], counted_length[env] = total, length
        self.returns, self.lengths = returns[-1] - counted_return, lengths[-1] - counted_length
        return episodes
