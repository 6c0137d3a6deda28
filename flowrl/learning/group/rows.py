"""Batches whose rows stay where they were made, until a group's members fetch them. It loads no JAX."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch, Origin
from flowrl.dataflow.context import Item
from flowrl.dataflow.failure import RowsLostError
from flowrl.errors import ActorLostError, suggest
from flowrl.runtime.references import Reference, fetch, put
from flowrl.trees import Array, Tree, map_leaves, named_leaves

MIN_PIECE_BYTES = 100_000
"""A smaller piece of observations would cost more to refer to than to send to every member."""

SAVE_TIMEOUT_S = 10.0
"""How long a checkpoint waits for the rows of a fragment that is waiting for its batch."""


class Part(NamedTuple):
    """One fragment or sample.

    Attributes:
        rest: The batch. If it has pieces, its observations have no columns.
        pieces: The observations, in equal runs of each block's columns: one for each member.
    """

    rest: Reference
    pieces: tuple[Reference, ...]
    columns: int
    blocks: int

    def columns_of(self, piece: int) -> NDArray[np.int64]:
        return np.arange(self.columns).reshape(self.blocks, len(self.pieces), -1)[:, piece].ravel()


class Rows(NamedTuple):
    """Where a batch's rows are. This is all that the driver sends to a member."""

    parts: tuple[Part, ...]
    blocks: int

    @property
    def columns(self) -> int:
        return sum(part.columns for part in self.parts)

    def fetch(self, wanted: NDArray[np.bool_] | None = None, timeout_s: float | None = None) -> Batch:
        """The whole batch. Its observations may be 0 in the columns that are not `wanted`.

        Raises:
            RowsLostError: A part is gone.
        """
        starts = np.cumsum([0, *(part.columns for part in self.parts)])
        pieces = [
            (reference, start + part.columns_of(index))
            for start, part in zip(starts, self.parts, strict=False)
            for index, reference in enumerate(part.pieces)
        ]
        pieces = [(reference, columns) for reference, columns in pieces if wanted is None or wanted[columns].any()]
        try:
            values = fetch([*(part.rest for part in self.parts), *(reference for reference, _ in pieces)], timeout_s)
        except ActorLostError as error:
            raise RowsLostError(f"the batch's rows cannot be fetched: {error}") from error
        rests, found = values[: len(self.parts)], values[len(self.parts) :]
        batch = Batch.concatenate(rests)
        if not any(part.pieces for part in self.parts):
            return batch
        places = [columns for _, columns in pieces]
        for start, part, rest in zip(starts, self.parts, rests, strict=False):
            if not part.pieces:
                places.append(start + np.arange(part.columns))
                found.append(rest.obs)

        def assemble(like: Array, *leaves: Array) -> Array:
            whole = np.zeros((len(like), self.columns, *like.shape[2:]), like.dtype)  # Unwritten pages take no memory.
            for columns, leaf in zip(places, leaves, strict=True):
                whole[:, columns] = leaf
            return whole

        return batch.replace(obs=map_leaves(assemble, batch.obs, *found))


class _Outline(NamedTuple):
    """What the driver knows of a batch without its rows.

    Attributes:
        known: Of a sample from prioritized replay, the fields that take its TD errors back to their rows.
    """

    rows: Rows
    names: tuple[str, ...]
    known: dict[str, Array]
    length: int
    valid_rows: int
    policy: str
    origins: tuple[Origin, ...]
    env_steps: int


class _InTransit:
    """Is pickled as an outline, and unpickled as a batch."""

    def __init__(self, outline: _Outline) -> None:
        self._outline = outline

    def __reduce__(self) -> tuple[object, ...]:
        return ReferencedBatch, (self._outline,)


class ReferencedBatch(Batch):
    """A batch that fetches its rows when a field is first read. A changed or pickled copy is an ordinary batch."""

    __slots__ = ("_fetched", "_outline")

    _fetched: dict[str, Tree]
    _outline: _Outline

    def __init__(self, outline: _Outline) -> None:
        own = {"_outline": outline, "_fetched": {}, "policy": outline.policy, "origins": outline.origins}
        for name, value in (own | {"blocks": outline.rows.blocks, "env_steps": outline.env_steps}).items():
            object.__setattr__(self, name, value)

    @property
    def _fields(self) -> dict[str, Tree]:  # type: ignore[override]
        if not self._fetched:
            try:
                self._fetched.update(self._outline.rows.fetch().fields)
            except RowsLostError as error:
                error.batch, error.rows = self, self.valid_rows
                raise
        return self._fetched

    @property
    def length(self) -> int:
        return self._outline.length

    @property
    def columns(self) -> int:
        return self._outline.rows.columns

    @property
    def rows(self) -> int:
        return self.length * self.columns

    @property
    def valid_rows(self) -> int:
        return self._outline.valid_rows

    def __getitem__(self, name: str) -> Tree:
        return self._outline.known[name] if name in self._outline.known else super().__getitem__(name)

    def __getattr__(self, name: str) -> Tree:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self:  # Asking for a field that it may lack must not fetch the rows.
            raise AttributeError(f"the batch has no field {name!r}; {suggest(name, self._outline.names)}")
        return self[name]

    def __contains__(self, name: str) -> bool:
        return name in self._outline.names

    def __repr__(self) -> str:
        return f"Batch({self.policy!r}, T={self.length}, B={self.columns}, fields: {', '.join(self._outline.names)})"


def by_reference(members: int, item: Item) -> Item:
    """What an actor sends to the driver in place of a batch that is bound for a group of that many members."""
    return _InTransit(_store(item, members)) if isinstance(item, Batch) else item


def for_members(batch: Batch, members: int) -> Rows | Batch:
    """What the driver sends to each member of a group."""
    if isinstance(batch, ReferencedBatch):
        return batch._outline.rows
    on_host = Batch.unchecked(map_leaves(np.asarray, batch.fields), batch.policy, batch.origins, batch.blocks)
    return _store(on_host, members).rows if _can_cut(on_host, members) else on_host


def join(batches: Sequence[Batch]) -> Batch:
    """`Batch.concatenate`, which fetches nothing. If any of the batches is by reference, so is the result."""
    if len(batches) < 2 or not any(isinstance(batch, ReferencedBatch) for batch in batches):
        return Batch.concatenate(batches)
    outlines = [batch._outline if isinstance(batch, ReferencedBatch) else _store(batch, 1) for batch in batches]
    first = outlines[0]
    if any((one.policy, one.length, {*one.names}) != (first.policy, first.length, {*first.names}) for one in outlines):
        return Batch.concatenate(batches)  # It says what is wrong.
    parts = tuple(part for one in outlines for part in one.rows.parts)
    joined = first._replace(
        rows=Rows(parts, first.rows.blocks if all(one.rows.blocks == first.rows.blocks for one in outlines) else 1),
        known={name: np.concatenate([one.known[name] for one in outlines], axis=1) for name in first.known},
        valid_rows=sum(one.valid_rows for one in outlines),
        origins=sum((one.origins for one in outlines), ()) if all(one.origins for one in outlines) else (),
        env_steps=sum(one.env_steps for one in outlines),
    )
    return ReferencedBatch(joined)


def field_names(batch: Batch) -> set[str]:
    """Fetches nothing."""
    return set(batch._outline.names if isinstance(batch, ReferencedBatch) else batch.fields)


def at_hand(batches: Sequence[Batch]) -> list[Batch]:
    """The batches with their rows in this process, without those whose rows have been lost."""
    found = []
    for batch in batches:
        with contextlib.suppress(RowsLostError):
            found.append(
                batch._outline.rows.fetch(timeout_s=SAVE_TIMEOUT_S) if isinstance(batch, ReferencedBatch) else batch
            )
    return found


def _store(batch: Batch, members: int) -> _Outline:
    fields, columns, blocks = map_leaves(np.asarray, batch.fields), batch.columns, batch.blocks
    pieces: tuple[Reference, ...] = ()
    if _can_cut(batch, members):

        def piece(index: int) -> Tree:
            def cut(leaf: Array) -> Array:
                runs = leaf.reshape(len(leaf), blocks, members, -1, *leaf.shape[2:])
                return np.ascontiguousarray(runs[:, :, index]).reshape(len(leaf), -1, *leaf.shape[2:])

            return map_leaves(cut, fields["obs"])

        pieces = tuple(put(piece(index)) for index in range(members))
        fields["obs"] = map_leaves(lambda leaf: leaf[:, :0], fields["obs"])
    rest = put(Batch.unchecked(fields, batch.policy, batch.origins, blocks, batch.env_steps))
    known = {name: fields[name] for name in ("valid", "replay_id")} if "replay_id" in fields else {}
    rows = Rows((Part(rest, pieces, columns, blocks),), blocks)
    return _Outline(
        rows, tuple(fields), known, batch.length, batch.valid_rows, batch.policy, batch.origins, batch.env_steps
    )


def _can_cut(batch: Batch, members: int) -> bool:
    """A learner narrows 64-bit integers by their values, which all members must therefore see."""
    leaves = [leaf for _, leaf in named_leaves(batch.obs)]
    return (
        batch.columns // batch.blocks % members == 0
        and sum(leaf.nbytes for leaf in leaves) >= members * MIN_PIECE_BYTES
        and all(leaf.size and (leaf.dtype.kind == "f" or leaf.dtype.itemsize < 8) for leaf in leaves)
    )
