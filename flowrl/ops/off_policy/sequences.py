"""Turns fragments into the sequences that recurrent networks are trained on from replay."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.plan.step import Site
from flowrl.errors import check_count
from flowrl.ops.off_policy.joining import Joining, links_up, prefixed, source_of, with_stepped
from flowrl.ops.results import expect
from flowrl.trees import map_leaves, named_leaves


class Sequences(Joining):
    """Turns each column of a fragment into a sequence for replay, with a burn-in and a stored recurrent state.

    This is the method of R2D2 (Kapturowski et al., 2019). The operator takes each worker's own fragments, after any
    `NStepReturns`, and puts the worker's previous `burn_in` rows in front of each. Those rows are `stepped` but not
    `valid`: they warm up the recurrent state and add no loss. Every row is therefore valid in exactly one sequence.
    After a worker's start, or if a fragment does not continue the previous one, the burn-in rows are zeros and are not
    `stepped`.

    The output has `burn_in` + T rows. Its `state` has the shape [1, B, ...], and is the state at each column's first
    stepped row. The operator's own state is each worker's last fragment.

    >>> fragments = [Batch(obs=np.zeros((3, 1)), reward=[[n], [n + 1]], state=[[n], [n + 1]]) for n in (1, 3)]
    >>> for batch in Sequences(burn_in=1)(fragments):
    ...     print(batch.reward[:, 0], batch.stepped[:, 0].astype(int), batch.valid[:, 0].astype(int), batch.state)
    [0 1 2] [0 1 1] [0 1 1] [[1]]
    [2 3 4] [1 1 1] [0 1 1] [[2]]

    Args:
        burn_in: The number of earlier rows to put in front of each sequence.

    Raises:
        ConfigError: `burn_in` is not a whole number of at least 0.
    """

    def __init__(self, burn_in: int) -> None:
        super().__init__()
        self.burn_in = check_count("Sequences", "burn_in", burn_in, minimum=0)

    def check(self, site: Site) -> None:
        for earlier in site.upstream():
            if isinstance(earlier.step, Sequences):
                raise site.error(f"{earlier.name} has already made sequences; remove one of the two")
            if isinstance(earlier.step, Joining):
                earlier.step._before_sequences = True

    def process(self, item: Batch) -> Iterator[Batch]:
        expect(item, Batch, "put it after the rollouts and NStepReturns")
        return self.join_each(item)

    def join(self, item: Batch) -> Iterator[Batch]:
        last = self._last.get(source_of(item))
        overlap = None if last is None else self._overlap(last, item)
        joined = prefixed(with_stepped(item), self.burn_in, None if overlap is None else last, overlap or 0)
        if self.burn_in:
            self._last[source_of(item)] = joined
        valid = joined.valid.copy()
        valid[: self.burn_in] = False
        state = None
        if "state" in joined:
            first, columns = joined.stepped.argmax(axis=0), np.arange(joined.columns)
            if any(len(leaf) < joined.length for _, leaf in named_leaves(joined.state)):
                raise ValueError("it needs the recurrent state of every row; put it once, after the rollouts")
            state = map_leaves(lambda leaf: leaf[first, columns][None], joined.state)
        yield joined.replace(valid=valid, state=state)

    def flush(self) -> tuple[()]:
        self._last.clear()
        return ()

    def _overlap(self, last: Batch, item: Batch) -> int | None:
        """How many of the last fragment's rows the new one repeats, or None if it does not go on from there."""
        if last.columns != item.columns:
            return None
        if not item.origins:
            if "steps" in item:
                raise ValueError("fragments from NStepReturns overlap, so they need origins to say where they begin")
            return 0 if links_up(last, item) else None
        before, now = last.origins[0], item.origins[0]
        overlap = before.first_row + last.length - now.first_row
        if (before.restart, before.envs) != (now.restart, now.envs):
            return None
        if not 0 <= overlap < min(item.length, last.length - self.burn_in):
            return None
        # NStepReturns pads over a dropped fragment, so that the row numbers alone would look unbroken.
        return overlap if links_up(last, item, overlap) else None
