"""The devices of one machine: `jax.jit` for one, and for several `jax.pmap` or the compiler's partitioning."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flowrl.batch import Batch
from flowrl.learning.devices import Devices, Train, find_devices
from flowrl.learning.updates.minibatches import Fields, Layout, Order, split
from flowrl.learning.updates.objective import Objective
from flowrl.learning.updates.update import Report, TargetRule, TrainState, Update
from flowrl.policies import backend
from flowrl.policies.weights import Params

MAX_ONE_THREAD_PRODUCTS = 2**23
"""Up to this many multiplications in an update's largest layer, sharing it among threads costs more than it saves."""


def local_devices(count: int | None, *, whole_batches: bool = False) -> Devices:
    """The first `count` of this machine's GPUs, or of its CPU devices if it has none. All of them by default.

    With `whole_batches`, the network and the loss see all of a minibatch's rows, however many devices there are.
    """
    members = find_devices(count)
    return Jit(members) if len(members) == 1 else (Partitioned if whole_batches else Pmap)(members)


class Jit(Devices):
    """One device."""

    def suited_to(self, objective: Objective, layout: Layout) -> Devices:
        if self.in_place or objective.model.has_convolutions():
            return self
        rows = layout.length * layout.columns // layout.minibatches
        largest = max((math.prod(array.shape) for array in objective.model.shapes.values()), default=0)
        return Jit([backend.one_thread_cpu()]) if rows * largest <= MAX_ONE_THREAD_PRODUCTS else self

    def compile(self, objective: Objective, target_rule: TargetRule | None) -> Train:
        whole = functools.partial(_on_one_device, Update(objective, target_rule, self, self.in_place))
        compiled: Train = jax.jit(whole, static_argnums=4, donate_argnums=(0,) if self.in_place else ())
        device = self.members[0]

        def train(
            state: TrainState, scales: Params, fields: Fields, order: Order | None, layout: Layout
        ) -> tuple[TrainState, Report]:
            state = state if state.key.device is device else self.place(state)
            return compiled(state, scales, fields, order, layout)

        return train

    def sharding(self, *, split: bool) -> jax.Device:
        return self.members[0]

    def arrange(self, batch: Batch) -> Fields:
        return batch.fields  # Compiled code splits them into blocks for free.

    def total(self, value: jax.Array) -> jax.Array:
        return value

    def gather(self, share: jax.Array, columns: int) -> jax.Array:
        return share


class Pmap(Devices):
    """Several devices, which each take some of a minibatch's columns or rows."""

    axis_name: str = "devices"

    def compile(self, objective: Objective, target_rule: TargetRule | None) -> Train:
        train: Train = jax.pmap(
            Update(objective, target_rule, self, self.in_place).train,
            axis_name=self.axis_name,
            in_axes=(None, None, 0, 0),
            out_axes=None,
            static_broadcasted_argnums=4,
            donate_argnums=(0,) if self.in_place else (),
            devices=self.everyone(),
        )
        return train

    def everyone(self) -> Sequence[jax.Device]:
        """All the devices that share an update."""
        return self.members

    def sharding(self, *, split: bool) -> jax.sharding.Sharding:
        mesh = jax.sharding.Mesh(np.array(self.members), (self.axis_name,))
        return jax.NamedSharding(mesh, jax.P(self.axis_name) if split else jax.P())

    def arrange(self, batch: Batch) -> Fields:
        return split(batch.fields, batch.blocks, self.shares)

    def total(self, value: jax.Array) -> jax.Array:
        return jnp.astype(jax.lax.psum(value, self.axis_name), value.dtype)

    def gather(self, share: jax.Array, columns: int) -> jax.Array:
        whole: jax.Array = jax.lax.all_gather(share, self.axis_name, axis=1, tiled=True)
        return whole[:, :columns]


class Partitioned(Devices):
    """Several devices that run the program of one, which the compiler cuts along a minibatch's columns.

    Any layer's statistics and random numbers are then those of one device, without the layer's knowing of others.
    """

    def __init__(self, members: Sequence[jax.Device]) -> None:
        super().__init__(members)
        self.shares = 1
        self._mesh = jax.sharding.Mesh(np.array(self.members), ("devices",))

    def compile(self, objective: Objective, target_rule: TargetRule | None) -> Train:
        train: Train = jax.jit(
            functools.partial(_on_one_device, Update(objective, target_rule, self, self.in_place)),
            static_argnums=4,
            donate_argnums=(0,) if self.in_place else (),
            in_shardings=self.sharding(split=False),  # Only inside the call may columns be cut unevenly.
            out_shardings=self.sharding(split=False),
        )
        return train

    def sharding(self, *, split: bool) -> jax.sharding.Sharding:
        return jax.NamedSharding(self._mesh, jax.P())

    def arrange(self, batch: Batch) -> Fields:
        return batch.fields

    def fields(self, batch: Batch) -> Fields:
        return batch.fields  # Copies that were transferred ahead are cut as `Pmap` takes them.

    def spread(self, batch: Batch) -> Batch:
        by_columns = jax.NamedSharding(self._mesh, jax.P(None, "devices"))
        return Batch.unchecked(jax.lax.with_sharding_constraint(dict(batch.fields), by_columns))

    def total(self, value: jax.Array) -> jax.Array:
        return value

    def gather(self, share: jax.Array, columns: int) -> jax.Array:
        return share


def _on_one_device(
    update: Update, state: TrainState, scales: Params, fields: Fields, order: Order | None, layout: Layout
) -> tuple[TrainState, Report]:
    fields, share = jax.tree.map(lambda leaf: leaf[0], (split(fields, layout.blocks, 1), order))
    return update.train(state, scales, fields, share, layout)
