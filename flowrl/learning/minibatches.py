"""How a batch is cut into blocks, minibatches and device shares."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch
from flowrl.errors import ConfigError
from flowrl.trees import map_leaves


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The static sizes of one call. The shuffle is drawn for the whole block, so devices do not change it.

    Attributes:
        length: T.
        columns: Of one block.
        by_rows: Whether minibatches are made of single rows, rather than whole columns.
    """

    length: int
    columns: int
    blocks: int
    epochs: int
    minibatches: int
    by_rows: bool
    devices: int

    @property
    def units(self) -> int:
        """How many rows or columns are shuffled."""
        return self.length * self.columns if self.by_rows else self.columns

    def check(self) -> None:
        if self.units % self.minibatches:
            divisors = [n for n in range(1, self.units + 1) if self.units % n == 0]
            nearest = min(divisors, key=lambda n: abs(n - self.minibatches))
            raise ConfigError(
                f"minibatches={self.minibatches} does not divide a batch's {self.units} "
                f"{'rows' if self.by_rows else 'columns'}; use a divisor, such as {nearest}"
            )

    def split(self, batch: Batch) -> dict[str, Any]:
        """The fields as [device, block, T, columns, ...], padded with filler so that the devices get as many."""

        def split_leaf(leaf: NDArray[Any]) -> NDArray[Any]:
            blocked = _padded(leaf.reshape(len(leaf), self.blocks, self.columns, *leaf.shape[2:]), 2, self.devices, 0)
            shared = blocked.reshape(len(leaf), self.blocks, self.devices, -1, *leaf.shape[2:])
            return shared.swapaxes(0, 2)

        fields: dict[str, Any] = map_leaves(split_leaf, batch.fields)
        return fields

    def shuffle(self, seed: int, updates: int) -> NDArray[np.int32] | None:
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

    def select(self, fields: dict[str, Any], chosen: jax.Array) -> Batch:
        """The minibatch of the chosen units. Single rows become columns with T = 1."""
        real = chosen < self.units
        chosen = jnp.where(real, chosen, 0)
        if self.by_rows:
            fields = dict(fields)
            steps = fields.pop("steps").reshape(-1)[chosen] if "steps" in fields else 1
            with_successors = jnp.stack([chosen, chosen + steps * self.columns])

            def take(leaf: jax.Array) -> jax.Array:
                index = chosen[None] if len(leaf) == self.length else with_successors
                return leaf.reshape(-1, *leaf.shape[2:]).at[index].get(mode="clip")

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


def _padded(array: NDArray[Any], axis: int, multiple: int, fill: int) -> NDArray[Any]:
    missing = -array.shape[axis] % multiple
    if not missing:
        return array
    widths = [(0, missing if index == axis else 0) for index in range(array.ndim)]
    return np.pad(array, widths, constant_values=fill)
