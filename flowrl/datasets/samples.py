"""Draws from a table the fields that replay would give: transitions, or sequences with a burn-in."""

from __future__ import annotations

import numpy as np

from flowrl.datasets.table import EpisodeTable
from flowrl.envs.masks import MASK_KEY
from flowrl.trees import Array, Tree, map_leaves


class Samples:
    """Uniform draws, with replacement. No sum of rewards and no sequence reaches from one episode into the next.

    With a `sequence_length`, each episode is cut into pieces of that many rows, so every row is valid in exactly one
    sequence. A column is then `burn_in` earlier rows, the piece, and the `n_step - 1` rows that its returns reach.
    """

    def __init__(
        self, table: EpisodeTable, *, n_step: int, gamma: float, sequence_length: int | None, burn_in: int
    ) -> None:
        self.table = table
        self._n_step, self._gamma, self._sequence_length, self._burn_in = n_step, gamma, sequence_length, burn_in
        self._returns = table.returns_to_go(gamma)
        self._lengths = np.diff(table.starts)
        self._pieces_before = np.append(0, np.cumsum(-(-self._lengths // (sequence_length or 1))))

    @property
    def count(self) -> int:
        """How many transitions or sequences there are."""
        return int(self._pieces_before[-1])

    def read(self, picks: Array) -> dict[str, Tree]:
        """The fields of a batch with a column for each of these transitions or sequences."""
        episode = self._pieces_before.searchsorted(picks, side="right") - 1
        first = (picks - self._pieces_before[episode]) * (self._sequence_length or 1)
        if self._sequence_length is None:
            fields = self._rows(episode, first[None], np.ones((1, len(picks)), bool))
            return fields | self._observations(episode, np.stack([first, first + fields.pop("steps")[0]]))
        offsets = np.arange(-self._burn_in, self._sequence_length + self._n_step)[:, None]
        at = first + offsets
        stepped = (at[:-1] >= 0) & (at[:-1] < self._lengths[episode])
        valid = stepped & (offsets[:-1] >= 0) & (offsets[:-1] < self._sequence_length)
        return self._rows(episode, at[:-1], valid) | self._observations(episode, at) | {"stepped": stepped}

    def _observations(self, episode: Array, at: Array) -> dict[str, Tree]:
        """`at` counts steps from each column's episode's start. Filler repeats the nearest observation."""
        table = self.table
        slots = table.starts[episode] + episode + at.clip(0, self._lengths[episode])
        fields = {"obs": map_leaves(lambda leaf: leaf.take(slots, axis=0), table.obs), "is_first": at == 0}
        return fields if table.masks is None else fields | {MASK_KEY: table.masks.take(slots, axis=0)}

    def _rows(self, episode: Array, at: Array, valid: Array) -> dict[str, Tree]:
        table, lengths = self.table, self._lengths[episode]
        rows, left = table.starts[episode] + at.clip(0, lengths - 1), lengths - at
        steps = np.where(valid, np.minimum(left, self._n_step), 1).astype(np.int32)
        reward = np.where(valid, table.reward.take(rows), np.float32(0))
        for ahead in range(1, int(steps.max())):
            reward += np.where(ahead < steps, self._gamma**ahead * table.reward.take(rows + ahead, mode="clip"), 0)
        terminates = table.terminated[episode]
        return {
            "action": table.action.take(rows, axis=0),
            "reward": reward,
            "terminated": terminates & (left == 1),
            "truncated": table.truncated[episode] & (left == 1),
            "valid": valid,
            "steps": steps,
            "discount": np.where(terminates & (left == steps), 0, self._gamma**steps).astype(np.float32),
            "return_to_go": np.where(valid, self._returns.take(rows), np.float32(0)),
        }
