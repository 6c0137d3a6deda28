"""The operator that puts whole episodes together from fragments."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from flowrl.batch import Batch, Origin
from flowrl.dataflow.generic import Shuffle
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.step import Site
from flowrl.errors import check_count
from flowrl.limits import MAX_ROWS
from flowrl.ops.batches import MixInReplay
from flowrl.ops.fragments import FragmentSource
from flowrl.ops.off_policy.joining import Joining
from flowrl.ops.off_policy.replay import Replay
from flowrl.ops.results import expect
from flowrl.trees import Array, State, map_leaves, named_leaves

logger = logging.getLogger("flowrl")

DROPPED = "episodes_dropped"

_Key: TypeAlias = tuple[str, int, int]
"""A column's policy, worker and env. The worker is -1 for fragments without origins."""


@dataclasses.dataclass(slots=True)
class _Column:
    """What is kept of one column between fragments.

    Attributes:
        next_row: The `first_row` of the fragment that goes on from the last.
        pieces: The valid rows of its open episode.
        steps: How many rows those are.
        skipping: Whether it is within an episode that has been counted as dropped.
    """

    next_row: int = 0
    pieces: list[Batch] = dataclasses.field(default_factory=list)
    steps: int = 0
    skipping: bool = False


class WholeEpisodes(Operator[Batch, Batch]):
    """Puts fragments together into complete episodes, and yields each episode once, as a batch of one column.

    An episode of n steps has the shape [n, 1], with no filler. It has all the fields of the fragments, from its
    `is_first` row to its final observation. With many agents, an episode is the turns of one agent. The episode's
    origin gives its first row, and the oldest weights that acted in it.

    The operator needs each fragment once and in order, so put it right after the rollouts or their gather. Its state is
    the unfinished episode of each env, which has at most `max_steps` rows.

    The operator never splices an episode across a gap. It drops an episode, and counts it as `episodes_dropped`, if the
    episode is too long, if its worker or env is replaced, if one of its fragments is lost, or if the input ends first.
    A resume also drops the unfinished episodes, because the envs start anew. Before a gather, a lost worker takes its
    unfinished episodes with it, and those are not counted.

    >>> from flowrl.testing import fake_batches
    >>> fragments = fake_batches(4, length=2, columns=1, episode_length=3)
    >>> [episode.reward[:, 0].tolist() for episode in WholeEpisodes(max_steps=100)(fragments)]
    [[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]]

    Args:
        max_steps: The length of the longest episode to keep. The first longer episode causes a warning.
        pad: Whether to pad every episode with filler to `max_steps` rows. A learner compiles again for each new shape,
            whereas padded episodes have one shape, and `ConcatBatches` can join them.

    Raises:
        ConfigError: `max_steps` is not a whole number of at least 1.
    """

    keeps_policy = True

    def __init__(self, max_steps: int, *, pad: bool = False) -> None:
        self.max_steps = check_count("WholeEpisodes", "max_steps", max_steps, maximum=MAX_ROWS)
        self.pad = pad
        self._columns: dict[_Key, _Column] = {}
        self._restarts: dict[tuple[str, int], int] = {}
        self._warned = False

    def check(self, site: Site) -> None:
        acting: Counter[str] = Counter()
        for earlier in site.upstream():
            if isinstance(earlier.step, Joining | MixInReplay | Replay | Shuffle):
                raise site.error(
                    f"it needs each row once and in order, which {earlier.name} does not give; "
                    "put it right after the rollouts or their gather"
                )
            if isinstance(earlier.step, FragmentSource):
                acting[earlier.step.policy.name] += 1
        if shared := [name for name, sources in acting.items() if sources > 1]:
            raise site.error(
                f"several sources act with {shared[0]!r}, and their workers have the same numbers; "
                "give each branch a WholeEpisodes of its own"
            )

    def process(self, item: Batch) -> Iterator[Batch]:
        expect(item, Batch, "put it after the rollouts")
        if "steps" in item or "stepped" in item:
            raise ValueError("these fragments overlap; put it before NStepReturns and Sequences")
        origins = item.origins or (Origin(-1, 0, range(item.columns), 0, 0),)
        columns = [origin._replace(envs=range(env, env + 1)) for origin in origins for env in origin.envs]
        if len(columns) != item.columns:
            raise ValueError(f"the batch has {item.columns} columns, but its origins account for {len(columns)}")
        for index, origin in enumerate(columns):
            yield from self._take(self._continued(item, index, origin), item, index, origin)

    def flush(self) -> tuple[()]:
        while self._columns:
            self._drop(self._columns.popitem()[1])
        return ()

    def held(self) -> int:
        return sum(bool(column.pieces) for column in self._columns.values())

    def get_state(self) -> State:
        columns = [(key, one.next_row, list(one.pieces), one.steps, one.skipping) for key, one in self._columns.items()]
        return {"columns": columns, "restarts": list(self._restarts.items())}

    def set_state(self, state: State) -> None:
        self._columns = {tuple(key): _Column(*kept) for key, *kept in state["columns"]}
        self._restarts = {tuple(worker): restart for worker, restart in state["restarts"]}

    def _continued(self, item: Batch, index: int, origin: Origin) -> _Column:
        """What is kept of this column, less an open episode that the fragment does not go on with."""
        worker = item.policy, origin.worker
        if self._restarts.setdefault(worker, origin.restart) != origin.restart:
            self._restarts[worker] = origin.restart  # With many agents, the replacement may use fewer columns.
            for key in [key for key in self._columns if key[:2] == worker]:
                self._drop(self._columns.pop(key))
        column = self._columns.setdefault((*worker, origin.envs.start), _Column())
        if column.pieces and not (
            column.next_row == origin.first_row if item.origins else _same_obs(column.pieces[-1], item, index)
        ):
            self._drop(column)
        column.next_row = origin.first_row + item.length
        return column

    def _take(self, column: _Column, item: Batch, index: int, origin: Origin) -> Iterator[Batch]:
        rows = np.flatnonzero(item.valid[:, index])
        first, last = item.is_first[:, index], item.terminated[:, index] | item.truncated[:, index]
        for run in np.split(rows, np.flatnonzero(first[rows[1:]] | last[rows[:-1]]) + 1) if len(rows) else ():
            if first[run[0]]:
                self._drop(column)  # An env that is restarted begins an episode without ending the last.
                column.skipping = False
            elif not column.pieces and not column.skipping:  # Its beginning was lost.
                self.context.count(DROPPED)
                column.skipping = True
            if not column.skipping:
                column.pieces.append(_piece(item, run, index, origin))
                column.steps += len(run)
                if column.steps > self.max_steps:
                    self._drop_long(column)
            if last[run[-1]]:
                pieces, column.pieces, column.steps, column.skipping = column.pieces, [], 0, False
                if pieces:
                    yield _joined(pieces, self.max_steps if self.pad else 0)

    def _drop(self, column: _Column) -> None:
        if column.pieces:
            self.context.count(DROPPED)
            column.pieces, column.steps, column.skipping = [], 0, True

    def _drop_long(self, column: _Column) -> None:
        if not self._warned:
            logger.warning("%s drops episodes of more than max_steps=%d steps", self.context.stage, self.max_steps)
        self._warned = True
        self._drop(column)


def _same_obs(piece: Batch, item: Batch, index: int) -> bool:
    same = map_leaves(lambda before, now: np.array_equal(before[-1, 0], now[0, index]), piece.obs, item.obs)
    return all(equal for _, equal in named_leaves(same))


def _piece(item: Batch, rows: Array, index: int, origin: Origin) -> Batch:
    """A copy of some rows of one column, which does not keep the fragment in memory."""
    by_length = {1: 0 * rows, item.length: rows, item.length + 1: np.append(rows, rows[-1] + 1)}
    fields = map_leaves(lambda leaf: leaf[by_length[len(leaf)], index : index + 1], item.fields)
    origins = (origin._replace(first_row=origin.first_row + int(rows[0])),) if item.origins else ()
    return Batch.unchecked(fields, item.policy, origins, env_steps=len(rows))


def _joined(pieces: list[Batch], length: int) -> Batch:
    """The pieces one below the other, and filler up to `length` rows."""
    steps = sum(piece.length for piece in pieces)

    def join(*parts: Array) -> Array:
        earlier = [part[: piece.length] for part, piece in zip(parts[:-1], pieces, strict=False)]
        filler = np.zeros((max(0, length - steps), *parts[-1].shape[1:]), parts[-1].dtype)
        return np.concatenate([*earlier, parts[-1], filler])

    version = min(piece.weights_version or 0 for piece in pieces)
    origins = tuple(origin._replace(weights_version=version) for origin in pieces[0].origins)
    fields = map_leaves(join, *[piece.fields for piece in pieces])
    return Batch.unchecked(fields, pieces[0].policy, origins, env_steps=steps)
