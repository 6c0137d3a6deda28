"""Compiles an update, with `jax.jit` for one device and `jax.pmap` for several, and moves arrays to and from them."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from flowrl.batch import Batch
from flowrl.errors import ConfigError
from flowrl.learning.updates.minibatches import Layout, split
from flowrl.learning.updates.objective import Evaluated, Objective
from flowrl.learning.updates.update import Report, TargetRule, TrainState, Update, UpdateByUpdate
from flowrl.limits import check_memory, say_bytes
from flowrl.policies import backend

logger = logging.getLogger("flowrl")

AXIS = "devices"

MAX_ONE_THREAD_PRODUCTS = 2**23
"""Up to this many multiplications in an update's largest layer, sharing it among threads costs more than it saves."""

SURELY_FITS_BYTES = 10**7
"""For fewer weights, tracing the optimizers to find their size would only slow the start."""


def find_devices(count: int | None) -> list[Any]:
    """The first `count` of this machine's GPUs, or its CPU devices if it has none. All of them by default."""
    try:
        found = jax.local_devices()
    except RuntimeError as error:
        raise ConfigError(f"JAX could not start: {error}") from error
    given = backend.GIVEN_PLATFORMS
    if given != backend.with_cpu(given) == jax.config.values["jax_platforms"] and found[0] == backend.cpu_device():
        _warn_of_missing_platform(given)
    if count is not None and count > len(found):
        raise ConfigError(
            f"num_devices is {count}, but JAX finds {len(found)} ({found[0].platform}); lower it, "
            "or install JAX's GPU build"
        )
    return list(found[:count])


@functools.cache
def _warn_of_missing_platform(platforms: str) -> None:
    logger.warning("JAX_PLATFORMS is %s, but JAX finds no such device, so the learner trains on the CPU", platforms)


def is_accelerator(device: Any) -> bool:
    return bool(device.platform != "cpu")


def check_state_fits(objective: Objective, devices: Sequence[Any]) -> None:
    """Raises `ConfigError` if this machine cannot hold the weights and the optimizers' state."""
    shapes = objective.model.shapes
    if (weights_bytes := _bytes_of(shapes)) < SURELY_FITS_BYTES:
        return
    state_bytes = weights_bytes + _bytes_of(jax.eval_shape(objective.initial_optimizers, shapes))
    # The first state passes through the host. A CPU also holds an update's result beside what it started from.
    check_memory(
        f"{say_bytes(weights_bytes)} of weights, with their optimizers' state,",
        state_bytes * (1 if is_accelerator(devices[0]) else 2),
        "use a smaller network (hidden_sizes, memory_size)",
    )


def _bytes_of(shapes: Any) -> int:
    return sum(math.prod(leaf.shape) * int(leaf.dtype.itemsize) for leaf in jax.tree.leaves(shapes))


def on_ordinary_devices(state: TrainState) -> TrainState:
    """The state, or a copy if it is on the one-thread CPU, whose arrays JAX will not combine with any others."""
    if state.key.devices() <= set(jax.local_devices()):
        return state
    copied: TrainState = jax.device_put(jax.device_get(state))
    return copied


class TransferredBatch(Batch):
    """A batch that also has its fields on some devices. A changed or pickled copy is an ordinary batch again."""

    __slots__ = ("_copies", "_devices")

    @classmethod
    def of(cls, batch: Batch, devices: Sequence[Any]) -> TransferredBatch:
        """Returns once the copy is complete."""
        copies = jax.block_until_ready(jax.device_put(_arguments(batch, devices), _sharding(devices, AXIS)))
        transferred = cls.unchecked(dict(batch.fields), batch.policy, batch.origins, batch.blocks, batch.env_steps)
        object.__setattr__(transferred, "_copies", copies)
        object.__setattr__(transferred, "_devices", list(devices))
        return transferred


class CompiledUpdate:
    """An objective's updates on some devices. The state has no device axis: `pmap` keeps a copy on each.

    Attributes:
        in_place: Whether `train` uses up the state that it is given. That spares an accelerator a second copy. On a
            CPU it gains nothing, and snapshots of the weights share the state's memory.
    """

    def __init__(self, objective: Objective, target_rule: TargetRule | None, devices: Sequence[Any]) -> None:
        self.in_place = is_accelerator(devices[0])
        self._objective = objective
        self._devices = list(devices)
        self._update = Update(objective, target_rule)
        self._chosen = self.in_place or len(devices) > 1
        self._by_update: Any = None
        self.apply = jax.jit(self._apply)
        donated = (0,) if self.in_place else ()
        if len(devices) > 1:
            self._train: Any = jax.pmap(
                Update(objective, target_rule, AXIS, self.in_place).train,
                axis_name=AXIS,
                in_axes=(None, None, 0, 0),
                out_axes=None,
                static_broadcasted_argnums=4,
                donate_argnums=donated,
                devices=devices,
            )
            return
        update = Update(objective, target_rule, None, self.in_place)
        self._train = jax.jit(functools.partial(_on_one_device, update), static_argnums=4, donate_argnums=donated)
        if not self.in_place and objective.model.has_convolutions():
            self._by_update = functools.partial(_on_one_device, UpdateByUpdate(objective, target_rule))
            self._chosen = True

    def train(
        self, state: TrainState, scales: Any, batch: Batch, order: Any, layout: Layout
    ) -> tuple[TrainState, Report]:
        """Starts all of a batch's updates. `order` has a leading device axis."""
        if not self._chosen:
            self._choose_threads(layout)
        if len(self._devices) == 1 and state.key.device is not self._devices[0]:
            state = self.place(state)
        train = self._by_update if self._by_update and layout.updates > 1 else self._train
        trained: tuple[TrainState, Report] = train(state, scales, _arguments(batch, self._devices), order, layout)
        return trained

    def place(self, state: TrainState) -> TrainState:
        """Copies a state to where an update leaves one, so that the second call is not compiled anew."""
        placed: TrainState = jax.device_put(jax.tree.map(np.array, state), _sharding(self._devices))
        return placed

    def to_host(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Read-only NumPy arrays that no later update changes."""
        if not self.in_place:
            return {name: np.asarray(array) for name, array in arrays.items()}
        copies: dict[str, Any] = jax.device_get(dict(arrays))  # It starts every transfer before it waits for one.
        return copies

    def _apply(self, state: TrainState, gradients: Any, metrics: Any, any_rows: Any) -> tuple[TrainState, Report]:
        update, updates = self._update, state.updates
        for name in self._objective.steps:
            evaluated = Evaluated(gradients[name], metrics[name], {})
            state, _ = update.apply(state, name, evaluated, any_rows & update.is_due(state, name))
        state = update.count_update(state, any_rows)
        return state, update.report(updates, state, metrics, {})

    def _choose_threads(self, layout: Layout) -> None:
        rows = layout.length * layout.columns // layout.minibatches
        largest = max((math.prod(array.shape) for array in self._objective.model.shapes.values()), default=0)
        if rows * largest <= MAX_ONE_THREAD_PRODUCTS:
            self._devices = [backend.one_thread_cpu()]
        self._chosen = True


def _on_one_device(update: Update, state: TrainState, scales: Any, fields: Any, order: Any, layout: Layout) -> Any:
    fields, order = jax.tree.map(lambda leaf: leaf[0], (split(fields, layout.blocks, 1), order))
    return update.train(state, scales, fields, order, layout)


def _arguments(batch: Batch, devices: Sequence[Any]) -> Any:
    """The fields, as the compiled update takes them."""
    if isinstance(batch, TransferredBatch) and batch._devices == devices:
        return batch._copies
    return batch.fields if len(devices) == 1 else split(batch.fields, batch.blocks, len(devices))


def _sharding(devices: Sequence[Any], *axes: str) -> Any:
    if len(devices) == 1:
        return devices[0]
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (AXIS,)), jax.P(*axes))
