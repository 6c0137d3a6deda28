"""How a batch is cut into blocks, minibatches and device shares."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch
from flowrl.errors import ConfigError
from flowrl.trees import Array, Tree, map_leaves

Fields: TypeAlias = Mapping[str, Tree]
"""A batch's fields, or a loss's outputs, by name."""

Order: TypeAlias = NDArray[np.int32]
"""Which rows or columns each update takes. See `Layout.shuffle`."""


class Layout(NamedTuple):
    """The static sizes of one call. The shuffle is drawn for the whole block, so devices do not change it.

    Attributes:
        length: T.
        columns: Of one block.
        by_rows: Whether minibatches are made of single rows, rather than whole columns.
        dense: Whether the rows are known to hold no filler, so that nothing needs masking.
    """

    length: int
    columns: int
    blocks: int
    epochs: int
    minibatches: int
    by_rows: bool
    devices: int
    dense: bool = False

    @property
    def units(self) -> int:
        """How many rows or columns are shuffled."""
        return self.length * self.columns if self.by_rows else self.columns

    @property
    def updates(self) -> int:
        return self.blocks * self.epochs * self.minibatches

    def shuffle(self, seed: int, updates: int) -> Order | None:
        """Which units each update takes, as [device, block, update, share], with `units` for padding.

        NumPy draws it, since XLA's sort would take longer than the small updates themselves.
        """
        if self.minibatches == 1:
            return None
        rng = np.random.default_rng([seed, updates])
        ordered = np.tile(np.arange(self.units, dtype=np.int32), (self.blocks, self.epochs, 1))
        order = rng.permuted(ordered, axis=-1).reshape(self.blocks, self.epochs * self.minibatches, -1)
        order = _padded(order, 2, self.devices, self.units)
        return np.moveaxis(order.reshape(*order.shape[:2], self.devices, -1), 2, 0)

    def select(self, fields: Fields, chosen: jax.Array) -> Batch:
        """The minibatch of the chosen units. Single rows become columns with T = 1."""
        real = self.devices == 1 or chosen < self.units
        chosen = jnp.where(real, chosen, 0)
        if self.by_rows:
            fields = dict(fields)
            steps = fields.pop("steps").reshape(-1)[chosen] if "steps" in fields else 1
            index_by_length = {
                1: chosen[None] % self.columns,
                self.length: chosen[None],
                self.length + 1: jnp.stack([chosen, chosen + steps * self.columns]),
            }

            def take(leaf: jax.Array) -> jax.Array:
                return leaf.reshape(-1, *leaf.shape[2:]).at[index_by_length[len(leaf)]].get(mode="clip")

            selected = jax.tree.map(take, fields)
        else:
            selected = jax.tree.map(lambda leaf: leaf[:, chosen], fields)
        return Batch.unchecked({**selected, "valid": selected["valid"] & real})

    def scatter(self, outputs: jax.Array, order: jax.Array) -> jax.Array:
        """Puts the last epoch's outputs, [update, time, share, ...], at their rows, with 0 at other devices'."""
        last = jnp.moveaxis(outputs[-self.minibatches :], 1, 0)
        placed = jnp.zeros((len(last), self.units, *last.shape[3:]), last.dtype)
        placed = placed.at[:, order[-self.minibatches :]].set(last, mode="drop")
        return placed.reshape(self.length, self.columns, *last.shape[3:])


@functools.lru_cache(maxsize=64)
def checked_layout(
    length: int, columns: int, blocks: int, epochs: int, minibatches: int, by_rows: bool, devices: int, dense: bool
) -> Layout:
    """Raises `ConfigError` if the minibatches do not divide a block."""
    layout = Layout(length, columns, blocks, epochs, minibatches, by_rows, devices, dense and devices == 1)
    if (units := layout.units) % minibatches:
        nearest = min((n for n in range(1, units + 1) if units % n == 0), key=lambda n: abs(n - minibatches))
        raise ConfigError(
            f"minibatches={minibatches} does not divide a batch's {units} {'rows' if by_rows else 'columns'}; "
            f"use a divisor, such as {nearest}"
        )
    return layout


def split(fields: Fields, blocks: int, devices: int) -> Fields:
    """The fields as [device, block, T, columns, ...], padded with filler so that the devices get as many."""

    def split_leaf(leaf: Array) -> Array:
        blocked = _padded(leaf.reshape(len(leaf), blocks, -1, *leaf.shape[2:]), 2, devices, 0)
        return blocked.reshape(len(leaf), blocks, devices, -1, *leaf.shape[2:]).swapaxes(0, 2)

    shares: Fields = map_leaves(split_leaf, fields)
    return shares


def _padded(array: Array, axis: int, multiple: int, fill: int) -> Array:
    missing = -array.shape[axis] % multiple
    if not missing:
        return array
    widths = [(0, missing if index == axis else 0) for index in range(array.ndim)]
    return np.pad(array, widths, constant_values=fill)
