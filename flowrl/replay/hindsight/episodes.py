"""Which of a ring's rows belong to one episode."""

from __future__ import annotations

import array
import bisect
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from flowrl.batch import Batch
from flowrl.replay.table import Ids

Strategy: TypeAlias = Literal["future", "final", "episode"]
Steps: TypeAlias = "array.array[int]"
"""The ids of one episode's valid rows, ascending. The first of them may have been overwritten."""

NO_EPISODE = -1


class _Tail(NamedTuple):
    """What a worker's next fragment needs of its last.

    Attributes:
        numbers: [T + 1, B]. They rise along a column wherever an episode begins.
        newest: For each column, the number and the steps of its newest episode.
    """

    numbers: Ids
    newest: list[tuple[int, Steps]]


class EpisodeIndex:
    """Each slot refers to its episode's steps, so an episode is forgotten when its last slot is overwritten."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._episodes = np.empty(slots, object)
        self._tails: dict[int | None, _Tail] = {}
        self._loading: dict[int, Steps] = {}

    def add(self, batch: Batch, ids: Ids, repeated: int, oldest: int) -> None:
        """Takes a fragment that has just been stored.

        Args:
            batch: The fragment.
            ids: Of its observations, [T + 1, B].
            repeated: How many of its first observations ended its worker's last fragment. With 0, none of its
                episodes goes on from there.
            oldest: The lowest id that the ring still holds.
        """
        self._loading.clear()
        worker = batch.origins[0].worker if len(batch.origins) == 1 else None
        begins = batch.is_first[1:] | batch.terminated | batch.truncated
        numbers = np.concatenate([np.zeros((1, batch.columns), np.int64), np.cumsum(begins, axis=0)])
        if repeated:
            tail = self._tails[worker]
            numbers, newest = numbers + tail.numbers[-repeated], tail.newest
        else:
            newest = [(NO_EPISODE, array.array("q"))] * batch.columns
        self._episodes[ids % self._slots] = None
        at = np.nonzero(batch.valid)
        for column, number, row_id in zip(at[1].tolist(), numbers[at].tolist(), ids[at].tolist(), strict=True):
            if newest[column][0] != number:
                newest[column] = number, array.array("q")
            self._append(newest[column][1], row_id)
        for _, steps in newest:
            if steps and steps[len(steps) // 2] < oldest:  # An endless episode must not grow for ever.
                del steps[: len(steps) // 2]
        self._tails[worker] = _Tail(numbers, newest)

    def choose(self, ids: Ids, strategy: Strategy, rng: np.random.Generator, oldest: int) -> Ids:
        """For each row, the id of a step of its episode that is still held, or `NO_EPISODE`."""
        chosen = []
        episodes, shares = self._episodes[ids % self._slots], rng.random(len(ids)).tolist()
        for row_id, steps, share in zip(ids.tolist(), episodes, shares, strict=True):
            if steps is None:
                chosen.append(NO_EPISODE)
            elif strategy == "final":
                chosen.append(steps[-1])
            else:
                first = bisect.bisect_left(steps, row_id if strategy == "future" else oldest)
                chosen.append(steps[first + int(share * (len(steps) - first))])
        return np.array(chosen, np.int64)

    def labels(self, slots: Ids) -> Ids:
        """A number for each slot's episode that no other in this ring has, or `NO_EPISODE`."""
        return np.array([NO_EPISODE if steps is None else steps[-1] for steps in self._episodes[slots]], np.int64)

    def load(self, ids: Ids, labels: Ids) -> None:
        """Takes more saved rows, oldest first, with a label that is one for each episode."""
        for row_id, label in zip(ids.tolist(), labels.tolist(), strict=True):
            if label != NO_EPISODE:
                self._append(self._loading.setdefault(label, array.array("q")), row_id)

    def nbytes(self) -> int:
        return 2 * self._episodes.nbytes  # A reference and an id for each slot.

    def _append(self, steps: Steps, row_id: int) -> None:
        steps.append(row_id)
        self._episodes[row_id % self._slots] = steps
