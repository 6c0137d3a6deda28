"""What operators share that put rows of a worker's previous fragment in front of its next."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.operator import Operator
from flowrl.trees import Array, State, map_leaves, named_leaves
from flowrl.visibility import internal


class Joining(Operator[Batch, Batch]):
    """Keeps the last fragment of each policy and worker. Where columns share no clock, it keeps each column's."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, int, int], Batch] = {}
        self._before_sequences = False

    @internal
    def join_each(self, item: Batch) -> Iterator[Batch]:
        """Calls `join` on a fragment, or on each column of one whose columns each have an origin of their own."""
        if len(item.origins) <= 1:
            yield from self.join(item)
            return
        if len(item.origins) != item.columns:
            raise ValueError("it needs each worker's own fragments; put it before the stage that joins them")
        joined: list[Batch] = []
        for index, origin in enumerate(item.origins):
            fields = map_leaves(operator.itemgetter(np.s_[:, index : index + 1]), item.fields)
            joined += self.join(Batch.unchecked(fields, item.policy, (origin,)))
        whole = Batch.concatenate(joined)
        yield Batch.unchecked(dict(whole.fields), item.policy, whole.origins, env_steps=item.env_steps)

    @internal
    def join(self, item: Batch) -> Iterator[Batch]:
        raise NotImplementedError

    def get_state(self) -> State:
        return {"last": list(self._last.values())}

    def set_state(self, state: State) -> None:
        self._last = {source_of(batch): batch for batch in state["last"]}


def source_of(batch: Batch) -> tuple[str, int, int]:
    return (
        (batch.policy, batch.origins[0].worker, batch.origins[0].envs.start) if batch.origins else (batch.policy, -1, 0)
    )


def links_up(last: Batch, item: Batch, row: int = 0) -> bool:
    """Whether `item` has, at `row`, the observations that `last` ends with, and in the same episodes."""
    if last.columns != item.columns or not (last.fields.keys() ^ item.fields.keys()) <= {"stepped"}:
        return False
    unfinished = last.fields.get("stepped", last.valid)[-1] & ~(last.terminated[-1] | last.truncated[-1])
    if (unfinished & item.is_first[row] & ~last.is_first[-1]).any():
        return False
    before, now = dict(named_leaves(last.obs)), dict(named_leaves(item.obs))
    return before.keys() == now.keys() and all(np.array_equal(before[path][-1], now[path][row]) for path in now)


def with_stepped(batch: Batch) -> Batch:
    """The batch with `stepped` spelled out, so that `valid` can change without it."""
    return batch if "stepped" in batch else batch.replace(stepped=batch.valid)


def prefixed(item: Batch, count: int, earlier: Batch | None, overlap: int = 0, *, spread: bool = False) -> Batch:
    """Puts `count` rows in front of `item`: those of `earlier` before its last `overlap`, or else zeros.

    A field with a value for each column keeps the item's. With `spread`, one whose earlier rows had other values
    gets a value for each row instead.
    """
    if not count:
        return item
    end = 0 if earlier is None else earlier.length - overlap

    def prepend(new: Array, old: Array | None = None) -> Array:
        if old is None:
            before = np.zeros((count, *new.shape[1:]), new.dtype)
        else:
            before = old.repeat(count, axis=0) if len(old) == 1 else old[end - count : end]
        if len(new) < item.length:  # A value for each column.
            if old is None or not spread or (before == new).all():
                return new
            new = new.repeat(item.length, axis=0)
        return np.concatenate([before, new])

    fields = map_leaves(prepend, item.fields, *([] if earlier is None else [earlier.fields]))
    origins = tuple(origin._replace(first_row=origin.first_row - count) for origin in item.origins)
    return Batch.unchecked(fields, item.policy, origins, env_steps=item.env_steps)
