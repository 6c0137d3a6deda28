"""Lays a fragment out as a sample from replay is: each row a column of its own, with its successor below it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from flowrl.batch import Batch
from flowrl.trees import Array, Tree, map_leaves


def as_transitions(batch: Batch) -> Batch:
    """The batch with T = 1 and without `steps`. Filler stays in it, and each block's rows stay in that block."""
    fields = dict(batch.fields)
    fields.pop("stepped", None)
    columns, rows = np.divmod(np.arange(batch.rows), batch.length)
    steps = fields.pop("steps")[rows, columns] if "steps" in fields else 1
    successors = np.clip(rows + steps, 0, batch.length).astype(np.int64)
    index = {1: 0 * rows[None], batch.length: rows[None], batch.length + 1: np.stack([rows, successors])}
    fields = map_leaves(lambda leaf: leaf[index[len(leaf)], columns], fields)
    return Batch.unchecked(fields, batch.policy, (), batch.blocks, batch.env_steps)


def in_rows_of(batch: Batch, values: Array) -> Array:
    """Puts values for `as_transitions(batch)`, [1, T * B, ...], at the batch's own rows: [T, B, ...]."""
    return values.reshape(batch.columns, batch.length, *values.shape[2:]).swapaxes(0, 1)


def outputs_for(batch: Batch, given: Batch, outputs: Mapping[str, Tree]) -> dict[str, Array]:
    """A loss's outputs in the batch's rows, where the loss was `given` either that batch or its transitions."""
    arrays = {name: np.asarray(value) for name, value in outputs.items()}
    return arrays if given.length == batch.length else {name: in_rows_of(batch, one) for name, one in arrays.items()}
