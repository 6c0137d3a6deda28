"""The first states of the episodes that begin within a fragment."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from flowrl.policies.timeline import where_rows
from flowrl.trees import Tree

MAX_SPARES = 8


class Spares(NamedTuple):
    """What `Resets` keeps from row to row.

    Attributes:
        taken: [N], the resets of each env in this fragment.
        made: [spares, N, ...], first states and observations that were made ahead, or None.
        made_at: [N], what `taken` was when they were made.
    """

    taken: jax.Array
    made: Tree
    made_at: jax.Array


@dataclasses.dataclass(frozen=True)
class Resets:
    """Gives each env's k-th reset the key `bits[k, env]`, so the results do not depend on `ahead`.

    Attributes:
        reset: Gives the first states and observations for bits [N, 2].
        bits: [rows, N, 2].
        ahead: Whether to make a few for each env, whenever one has none left. Otherwise every row resets every env and
            keeps what it needs. That suits an accelerator, which would wait for the host to decide, and several
            devices, which would wait for each other.
    """

    reset: Callable[[jax.Array], Tree]
    bits: jax.Array
    ahead: bool

    def begin(self) -> Spares:
        taken = jnp.zeros(self.bits.shape[1], jnp.int32)
        shapes = jax.eval_shape(self._make, taken) if self.ahead else None
        return Spares(taken, jax.tree.map(jnp.zeros_like, shapes), taken - self._count)

    def apply(self, spares: Spares, wanted: jax.Array, stepped: Tree) -> tuple[Spares, Tree]:
        """The `stepped` states and observations, with first ones in place of those that are `wanted`."""
        taken = spares.taken
        if not self.ahead:
            first = self.reset(_of_each_env(self.bits, taken))
            return spares._replace(taken=taken + wanted), where_rows(wanted, first, stepped)
        # A loop of no round or one, since a `cond` would copy the spares when it keeps them. The maximum is `taken`,
        # but XLA would move the work out of the loop if it did not depend on `old`.
        spares = jax.lax.while_loop(
            lambda old: (wanted & (taken - old.made_at >= self._count)).any(),
            lambda old: Spares(taken, self._make(jnp.maximum(taken, old.made_at)), taken),
            spares,
        )

        def with_first() -> Tree:
            first = jax.tree.map(lambda made: _of_each_env(made, taken - spares.made_at), spares.made)
            return where_rows(wanted, first, stepped)

        return spares._replace(taken=taken + wanted), jax.lax.cond(wanted.any(), with_first, lambda: stepped)

    @property
    def _count(self) -> int:
        """An episode takes two rows at least."""
        return min(MAX_SPARES, (len(self.bits) + 1) // 2)

    def _make(self, taken: jax.Array) -> Tree:
        return jax.vmap(self.reset)(_of_each_env(self.bits, taken + jnp.arange(self._count)[:, None]))


def _of_each_env(rows: jax.Array, index: jax.Array) -> jax.Array:
    """`rows[index[..., env], env]`. An index beyond the last row belongs to a reset that is never used."""

    def of_one(column: jax.Array, index: jax.Array) -> jax.Array:
        return column.at[index].get(mode="clip")

    return jax.vmap(of_one, (1, index.ndim - 1), index.ndim - 1)(rows, index)
