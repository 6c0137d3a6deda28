"""Which devices a worker's compiled envs are stepped on."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import numpy as np

from flowrl.policies import backend
from flowrl.policies.model import Model

MAX_ONE_THREAD_PRODUCTS = 2**23
"""Up to this many multiplications in a step's largest layer, sharing it among threads costs more than it saves."""


class EnvPlacement(NamedTuple):
    """Where arrays go.

    Attributes:
        is_host: Whether that is one CPU device, whose arrays NumPy reads without a copy.
        whole: For what every device needs.
        by_env: For arrays [envs, ...].
        by_column: For arrays [time, envs, ...].
    """

    is_host: bool
    whole: jax.sharding.Sharding
    by_env: jax.sharding.Sharding
    by_column: jax.sharding.Sharding


def place_envs(envs: int, model: Model, num_devices: int | None) -> EnvPlacement:
    """Spreads the envs over the first `num_devices` of this process, or as many of those as can have equal shares."""
    found = jax.local_devices()[:num_devices]
    devices = found[: max(count for count in range(1, len(found) + 1) if envs % count == 0)]
    if len(devices) > 1:
        mesh = jax.sharding.Mesh(np.array(devices), ("devices",))
        specs = jax.P(), jax.P("devices"), jax.P(None, "devices")
        return EnvPlacement(False, *(jax.NamedSharding(mesh, spec) for spec in specs))
    device = devices[0]
    if is_host := device == backend.cpu_device():
        largest = max((math.prod(array.shape) for array in model.shapes.values()), default=0)
        if envs * largest <= MAX_ONE_THREAD_PRODUCTS and not model.has_convolutions():
            device = backend.one_thread_cpu()
    return EnvPlacement(is_host, *[jax.sharding.make_single_device_sharding(device)] * 3)
