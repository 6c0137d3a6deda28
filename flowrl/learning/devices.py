"""Compiles an update: with `jax.jit` for one device, and `jax.pmap` for several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from flowrl.errors import ConfigError
from flowrl.learning.minibatches import Layout
from flowrl.learning.objective import Objective
from flowrl.learning.update import Report, TargetRule, TrainState, Update, UpdateByUpdate

AXIS = "devices"

Train = Callable[[TrainState, Any, Any, Any, Layout], tuple[TrainState, Report]]
"""Takes the state, the scales, and a batch's fields and order with a leading device axis."""


def find_devices(count: int | None) -> list[Any]:
    """The first `count` of this machine's GPUs, or its CPU devices if it has none. All of them by default."""
    found = jax.local_devices()
    if count is not None and count > len(found):
        raise ConfigError(
            f"num_devices is {count}, but JAX finds {len(found)} ({found[0].platform}); lower it, "
            "or install JAX's GPU build"
        )
    return list(found[:count])


def compile_train(objective: Objective, target_rule: TargetRule | None, devices: Sequence[Any]) -> Train:
    """The state has no device axis either way: `pmap` keeps a copy on each device."""
    if len(devices) > 1:
        train: Train = jax.pmap(
            Update(objective, target_rule, AXIS).train,
            axis_name=AXIS,
            in_axes=(None, None, 0, 0),
            out_axes=None,
            static_broadcasted_argnums=4,
            devices=devices,
        )
        return train
    by_update = devices[0].platform == "cpu" and objective.model.has_convolutions()
    update = (UpdateByUpdate if by_update else Update)(objective, target_rule)

    def on_one_device(state: TrainState, scales: Any, fields: Any, order: Any, layout: Layout) -> Any:
        fields, order = jax.tree.map(lambda leaf: leaf[0], (fields, order))
        return update.train(state, scales, fields, order, layout)

    return on_one_device if by_update else jax.jit(on_one_device, static_argnums=4)


def place(state: TrainState, devices: Sequence[Any]) -> TrainState:
    """Puts a state where an update leaves one, so that the second call is not compiled anew."""
    replicated = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (AXIS,)), jax.P())
    placed: TrainState = jax.device_put(state, devices[0] if len(devices) == 1 else replicated)
    return placed
