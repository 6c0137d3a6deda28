"""Finished episodes."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowrl.trees import Array


class Episode(NamedTuple):
    """One finished episode. Each appears in the `episodes` of exactly one `TrainResult`.

    Attributes:
        total_reward: Its return: the sum of the env's own rewards, not discounted, clipped or normalized. With many
            agents, the sum over the agents of trainable policies, or over all agents if there were none.
        length: The number of env steps in it.
        worker: The index of the worker that ran it.
        env: The env's index on that worker.
        info: A copy of those of the workers' `info_keys` that were in its last step's `info`.
        seats: With many agents, each agent's name, policy and return.
    """

    total_reward: float
    length: int
    worker: int = 0
    env: int = 0
    info: Mapping[str, Any] = {}
    seats: tuple[tuple[str, str, float], ...] = ()


def total_reward(agents: Sequence[tuple[float, bool]]) -> float:
    """`Episode.total_reward` for many agents, from each one's return and whether its policy is trainable."""
    return sum([total for total, trainable in agents if trainable] or [total for total, _ in agents], 0.0)


class EpisodeTracker:
    """Adds up returns and lengths across fragments, with no Python work for each row."""

    def __init__(self, worker: int, count: int) -> None:
        self._returns = np.zeros(count)
        self._lengths = np.zeros(count, np.int64)
        self.infos: list[deque[Mapping[str, object]]] = [deque() for _ in range(count)]
        self._worker = worker

    def unfinished(self) -> list[Episode]:
        so_far = enumerate(zip(self._returns.tolist(), self._lengths.tolist(), strict=True))
        return [Episode(total, length, self._worker, env, {}) for env, (total, length) in so_far]

    def update(self, reward: Array, ended: Array, valid: Array, dropped: Array) -> list[Episode]:
        """Takes a fragment, and returns the episodes that ended in it, in the order of their ends.

        A `dropped` row forgets the episode in progress.
        """
        returns = self._returns + reward.cumsum(axis=0)
        lengths = self._lengths + valid.cumsum(axis=0)
        at = (ended | dropped).nonzero()
        if not len(at[0]):
            self._returns, self._lengths = returns[-1], lengths[-1]
            return []
        counted_return, counted_length = [0.0] * len(self.infos), [0] * len(self.infos)
        episodes = []
        ends = zip(at[1].tolist(), ended[at].tolist(), returns[at].tolist(), lengths[at].tolist(), strict=True)
        for env, whole, total, length in ends:
            if whole:
                info = self.infos[env].popleft() if self.infos[env] else {}
                own_return, own_length = total - counted_return[env], length - counted_length[env]
                episodes.append(Episode(own_return, own_length, self._worker, env, info))
            counted_return[env], counted_length[env] = total, length
        self._returns, self._lengths = returns[-1] - counted_return, lengths[-1] - counted_length
        return episodes
