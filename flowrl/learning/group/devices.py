"""The devices of all the processes in a `jax.distributed` group. Every process must make the same calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch
from flowrl.errors import ConfigError
from flowrl.learning.devices import Devices, Train, find_devices
from flowrl.learning.local_devices import Partitioned, Pmap
from flowrl.learning.updates.minibatches import Fields, Layout, Order
from flowrl.learning.updates.objective import Objective
from flowrl.learning.updates.update import Report, TargetRule, TrainState
from flowrl.policies.weights import Params
from flowrl.trees import Array, map_leaves


class GroupDevices:
    """The first `count` devices of each process, in the processes' order. All of them by default.

    Attributes:
        own: This process's.
        span: The positions of those among `all`.
    """

    def __init__(self, count: int | None) -> None:
        self.own = find_devices(count)
        each = [jax.local_devices(process)[:count] for process in range(jax.process_count())]
        if len(found := {(len(devices), *{one.platform for one in devices}) for devices in each}) > 1:
            listed = " and ".join(" ".join(map(str, kind)) for kind in sorted(found))
            raise ConfigError(f"all members of a group need the same devices, but they have {listed}")
        self.all = [device for devices in each for device in devices]
        self.span = slice(jax.process_index() * len(self.own), (jax.process_index() + 1) * len(self.own))

    def for_updates(self, *, whole_batches: bool) -> Devices:
        """With `whole_batches`, the network and the loss see all of a minibatch's rows. See `local_devices`."""
        return GroupPartitioned(self.all) if whole_batches else GroupPmap(self)

    def own_columns(self, columns: int, blocks: int) -> NDArray[np.bool_] | None:
        """Which of a batch's columns `GroupPmap` reads in this process. None if that may be any."""
        if columns // blocks % len(self.all):
            return None
        own = np.zeros((blocks, len(self.all), columns // blocks // len(self.all)), bool)
        own[:, self.span] = True
        return own.ravel()

    def all_agree(self, vote: bool) -> bool:
        """Waits for all processes, and returns whether each has voted yes."""
        return bool(np.asarray(self._least(np.full(len(self.own), vote, np.int32))))

    @functools.cached_property
    def _least(self) -> Callable[[Array], jax.Array]:
        least: Callable[[Array], jax.Array] = jax.pmap(
            functools.partial(jax.lax.pmin, axis_name="devices"), "devices", out_axes=None, devices=self.all
        )
        return least


class GroupPmap(Pmap):
    """`Pmap` across processes. Each gives it the shares of its own devices, and gets the state back on those."""

    def __init__(self, group: GroupDevices) -> None:
        super().__init__(group.own)
        self.shares = len(group.all)
        self._group = group

    def everyone(self) -> Sequence[jax.Device]:
        return self._group.all

    def compile(self, objective: Objective, target_rule: TargetRule | None) -> Train:
        mapped, span = super().compile(objective, target_rule), self._group.span

        def train(
            state: TrainState, scales: Params, fields: Fields, order: Order | None, layout: Layout
        ) -> tuple[TrainState, Report]:
            return mapped(state, scales, fields, None if order is None else order[span], layout)

        return train

    def arrange(self, batch: Batch) -> Fields:
        own: Fields = map_leaves(lambda shares: shares[self._group.span], super().arrange(batch))
        return own


class GroupPartitioned(Partitioned):
    """`Partitioned` across processes. Each gives it the whole batch."""

    def place(self, state: TrainState) -> TrainState:
        def everywhere(leaf: Array) -> jax.Array:
            copy = np.array(leaf)  # device_put would first compare the processes' values, over the network.
            return jax.make_array_from_callback(copy.shape, self.sharding(split=False), lambda index: copy[index])

        placed: TrainState = jax.tree.map(everywhere, state)
        return placed
