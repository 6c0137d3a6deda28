"""What a loss gets besides the model and the batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.no_target import NoTargetError
from flowrl.policies.network import Module
from flowrl.policies.weights import Params
from flowrl.trees import Tree
from flowrl.visibility import internal_attributes


@internal_attributes("axis_name")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LossContext:
    """The learner's state, as a loss sees it.

    Attributes:
        key: A random key, new for each update, and the same on all devices. For noise in each row, use `normal`.
        updates: How many updates came before this one.
        schedules: The value of each of the learner's schedules at `updates`.
        variables: The current values of the loss's own `variables`.
        target_model: The target network, or None. Read it through `target`.
        axis_name: The axis of the devices that share the batch, or None with one device.
    """

    key: Any = None
    updates: int | jax.Array = 0
    schedules: Params = dataclasses.field(default_factory=dict)
    variables: Params = dataclasses.field(default_factory=dict)
    target_model: Module = None
    axis_name: str | None = None

    @property
    def target(self) -> Module:
        """The target network."""
        if self.target_model is None:
            raise NoTargetError("the loss reads a target network; add UpdateTargetNetwork(learner, ...) to the plan")
        return self.target_model

    def normal(self, shape: tuple[int, ...]) -> jax.Array:
        """Standard normal noise, [T, B, ...]. Each column gets the same whatever the number of devices."""
        length, columns, *rest = shape
        shares = 1 if self.axis_name is None else jax.lax.axis_size(self.axis_name)
        # A number then depends on its position alone, not on how many there are.
        with jax.threefry_partitionable(True):
            noise = jax.random.normal(self.key, (shares, columns, length, *rest))
        return noise[0 if self.axis_name is None else jax.lax.axis_index(self.axis_name)].swapaxes(0, 1)

    def total(self, value: Tree) -> Tree:
        """The sum over devices."""
        return value if self.axis_name is None else jax.lax.psum(value, self.axis_name)

    def mean(self, values: jax.Array, valid: jax.Array) -> jax.Array:
        """The mean over the valid rows of all devices."""
        mean: jax.Array = self.total(jnp.where(valid, values, 0).sum()) / jnp.maximum(self.total(valid.sum()), 1)
        return mean

    def standardize(self, values: jax.Array, valid: jax.Array) -> jax.Array:
        """Shifts and scales to mean 0 and deviation 1, over the valid rows of all devices."""
        centred = values - self.mean(values, valid)
        return centred / (jnp.sqrt(self.mean(centred**2, valid)) + 1e-8)


LossResult: TypeAlias = tuple[jax.Array, Mapping[str, jax.Array], Mapping[str, jax.Array]]

Loss: TypeAlias = Callable[[Module, Batch, LossContext], LossResult]
"""`loss(model, batch, context) -> (per_row, metrics, outputs)`.

`per_row` is [T, B]; the learner averages it over the valid rows. Metrics are [T, B], averaged the same way,
or scalars. Outputs are [T, B, ...] and come back in row order, as TD errors must.

A loss with coefficients that adapt has a dict `variables` of their first values, and a method
`adapt(variables, metrics)` that returns the next ones after each update.
"""

Prepare: TypeAlias = Callable[[Module, Batch, LossContext], Mapping[str, jax.Array]]
"""`prepare(model, batch, context)` returns fields to add to a batch, once, before its epochs."""
