"""Carries a recurrent state along the columns of a batch, as the worker that made them did."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.errors import ConfigError
from flowrl.trees import Tree


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Each column's first state, and what happens to the state at each of the T + 1 observations.

    It is reset where an episode begins, and held over filler that pads a column. Over rows that the env
    stepped from but that are not valid, such as a burn-in, it advances and passes no gradient.
    """

    start: Tree
    is_first: jax.Array
    stepped: jax.Array
    valid: jax.Array

    @classmethod
    def of(cls, batch: Batch) -> Timeline:
        if "state" not in batch:
            raise ConfigError("the network is recurrent, but the batch has no state; its workers need the same network")
        stepped = batch.fields.get("stepped", batch.valid)
        first, columns = jnp.argmax(stepped, axis=0), jnp.arange(batch.columns)
        # Filler's own state means nothing. A sequence keeps just one row.
        start = jax.tree.map(lambda leaf: leaf[0] if len(leaf) == 1 else jnp.asarray(leaf)[first, columns], batch.state)
        last = jnp.zeros((1, batch.columns), bool)
        return cls(start, batch.is_first, jnp.concatenate([stepped, last]), jnp.concatenate([batch.valid, last]))

    def __getitem__(self, key: str | int) -> Timeline:
        """The timeline of one part of the state."""
        return dataclasses.replace(self, start=self.start[key])

    def scan(self, advance: Callable[[Tree, Tree], tuple[Tree, Tree]], initial: Tree, rows: Tree) -> Tree:
        """Stacks the results of `advance(state, row) -> (next state, result)` for the T + 1 rows."""

        def one_row(state: Tree, row: Tree) -> tuple[Tree, Tree]:
            inputs, is_first, stepped, valid = row
            state = where_rows(is_first, initial, state)
            after, result = advance(state, inputs)
            after = where_rows(valid, after, where_rows(stepped, jax.lax.stop_gradient(after), state))
            return jax.tree.map(_at_precision_of, after, self.start), result

        return jax.lax.scan(one_row, self.start, (rows, self.is_first, self.stepped, self.valid))[1]


def _at_precision_of(new: jax.Array, old: jax.Array) -> jax.Array:
    """In JAX's 64-bit mode a step can widen a state, which a loop must keep in one dtype."""
    return new.astype(old.dtype) if new.dtype == jnp.float64 and old.dtype == jnp.float32 else new


def where_rows(mask: Tree, chosen: Tree, other: Tree) -> Tree:
    """Each row of `other`'s arrays, or of `chosen`'s where the mask is true."""
    return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(mask, range(1, b.ndim)), a, b), chosen, other)
