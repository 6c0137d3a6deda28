"""Mixed precision: the layers that take the time compute in bfloat16, on weights that stay in float32."""

from __future__ import annotations

import jax.numpy as jnp
from flax import nnx

from flowrl.errors import ConfigError
from flowrl.policies.model import Model
from flowrl.policies.network import Module

WIDE = 128
"""A linear layer with fewer inputs or outputs stays in float32. That spares the heads, whose digits matter most."""


def in_bfloat16(module: Module) -> Module:
    """Switches a module's convolutions and wide linear layers over, and returns it."""
    for layer in _wide_layers(module):
        layer.dtype = jnp.bfloat16
        if isinstance(layer, nnx.Linear):
            layer.preferred_element_type = jnp.float32
    return module


def require_wide_layers(model: Model) -> None:
    if not _wide_layers(model.module(model.shapes)):
        raise ConfigError(
            "bfloat16 would have no effect, because the network has no nnx.Conv, "
            f"and no nnx.Linear with at least {WIDE} inputs and outputs"
        )


def _wide_layers(module: Module) -> list[nnx.Conv | nnx.Linear]:
    return [
        layer
        for _, layer in nnx.iter_modules(module)
        if isinstance(layer, nnx.Conv)
        or (isinstance(layer, nnx.Linear) and min(layer.in_features, layer.out_features) >= WIDE)
    ]
