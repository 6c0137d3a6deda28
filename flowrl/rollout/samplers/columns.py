"""Lays the turns of one policy's agents out as fragments of a fixed shape."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from flowrl.batch import Batch, Origin
from flowrl.envs.infos.fields import InfoFields
from flowrl.envs.layout import Layout
from flowrl.envs.masks import MASK_KEY
from flowrl.trees import Array


class Chosen(NamedTuple):
    """One row of a call of the policy: its actions and further fields, flattened."""

    leaves: list[Array]
    structure: jax.tree_util.PyTreeDef
    row: int
    weights_version: int


class Seen(NamedTuple):
    obs: Array
    mask: Array | None
    is_first: bool


class Step(NamedTuple):
    chosen: Chosen
    reward: float
    terminated: bool
    truncated: bool
    packed_info: Array | None


class Column:
    """An endless column. One agent has it for a whole episode, and then the next, after a row of filler."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.first_row = 0
        self.seen: list[Seen] = []
        self.steps: list[Step | None] = []

    def add(self, step: Step | None, seen: Seen) -> None:
        if self.seen:
            self.steps.append(step)
        self.seen.append(seen)

    def cut(self, length: int) -> Column:
        """Takes its first rows off, as a column of their own. The last observation stays in both."""
        part = Column(self.index)
        part.first_row, part.seen, part.steps = self.first_row, self.seen[: length + 1], self.steps[:length]
        self.first_row, self.seen, self.steps = self.first_row + length, self.seen[length:], self.steps[length:]
        return part


class Columns:
    """One policy's columns on one worker. Columns share no clock, so a fragment is any `columns` full ones."""

    def __init__(self, name: str, layout: Layout, info_fields: InfoFields, worker: int, restart: int) -> None:
        self._info_fields = info_fields
        self._name, self._layout, self._source = name, layout, (worker, restart)
        self._all: list[Column] = []
        self._free: deque[Column] = deque()  # The longest idle comes first, so that no rows grow old in one.
        self._full: list[Column] = []
        self._example: Chosen | None = None

    def take(self) -> Column:
        if not self._free:
            self._all.append(column := Column(len(self._all)))
            return column
        return self._free.popleft()

    def give_back(self, column: Column) -> None:
        self._free.append(column)

    def fragments(self, length: int, columns: int) -> list[Batch]:
        """The fragments that are complete. Other rows wait for a later call."""
        for column in self._all:
            self._example = self._example or next((step.chosen for step in column.steps if step), None)
            while len(column.steps) >= length:
                self._full.append(column.cut(length))
        made = []
        while len(self._full) >= columns and self._example is not None:
            made.append(self._fragment(self._full[:columns], self._example))
            del self._full[:columns]
        return made

    def _fragment(self, parts: list[Column], example: Chosen) -> Batch:
        def as_field(values: Iterable[object], dtype: type | None = None) -> Array:
            array = np.array(list(values), dtype)  # NumPy would take a tuple for one record.
            return np.ascontiguousarray(array.reshape(len(parts), -1, *array.shape[1:]).swapaxes(0, 1))

        blank = example._replace(leaves=[np.zeros_like(leaf) for leaf in example.leaves])
        filler = Step(blank, 0.0, False, False, np.zeros(self._info_fields.width))
        obs, masks, is_first = zip(*[seen for part in parts for seen in part.seen], strict=True)
        steps = [step for part in parts for step in part.steps]
        chosen, reward, terminated, truncated, infos = zip(*[step or filler for step in steps], strict=True)
        leaves = [as_field([one.leaves[index][one.row] for one in chosen]) for index in range(len(example.leaves))]
        fields = {
            "obs": self._layout.unpack(as_field(obs)),
            "reward": as_field(reward, np.float64),
            "terminated": as_field(terminated),
            "truncated": as_field(truncated),
            "is_first": as_field(is_first),
            "valid": as_field([step is not None for step in steps]),
            **({} if masks[0] is None else {MASK_KEY: as_field(masks)}),
            **jax.tree.unflatten(example.structure, leaves),
        }
        if self._info_fields:
            fields |= self._info_fields.unpack(as_field(infos), beside=fields)
        origins = tuple(self._origin(part, example) for part in parts)
        return Batch.unchecked(fields, self._name, origins, env_steps=int(fields["valid"].sum()))

    def _origin(self, part: Column, example: Chosen) -> Origin:
        version = min((step.chosen.weights_version for step in part.steps if step), default=example.weights_version)
        return Origin(*self._source, range(part.index, part.index + 1), part.first_row, version)
