"""Makes Flax's layers, as users write them, follow a `Mode`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen, nnx

from flowrl.errors import ConfigError
from flowrl.policies.modes.mode import GREEDY, Mode, current_mode, statistics_mask
from flowrl.trees import Tree

_DROPOUTS = (nnx.Dropout, nnx.MultiHeadAttention)
_STAYS_OFF = "_flowrl_stays_off"
"""Marks dropout that was made deterministic and without rngs, as in a network that is not meant to use it."""

_FIRST_STREAM = 2**30
"""Far from the keys that a network derives of `Inputs.key` itself."""


class _BatchNorm(nnx.BatchNorm):
    """Leaves filler out of its statistics, and never lets a row's action depend on the rows beside it."""

    def __call__(self, x: jax.Array, use_running_average: bool | None = None, *, mask: jax.Array | None = None) -> Tree:
        running = self.use_running_average if use_running_average is None else use_running_average
        running = running or current_mode().training is False
        return super().__call__(x, running, mask=mask if running or mask is not None else statistics_mask(x))


class _ToNNX(nnx.bridge.ToNNX):
    """Lets a Linen module's statistics move, and leaves filler out of them."""

    def __call__(self, *args: Tree, mutable: Tree = None, **kwargs: Tree) -> Tree:
        if mutable is None and current_mode().training is not False:
            mutable = ["batch_stats"]
        with linen.intercept_methods(_without_filler):
            return super().__call__(*args, mutable=mutable, **kwargs)


def _without_filler(call: Callable[..., Tree], args: Tree, kwargs: Tree, context: Tree) -> Tree:
    layer = context.module
    if not isinstance(layer, linen.BatchNorm) or context.method_name != "__call__":
        return call(*args, **kwargs)
    given = dict(zip(("x", "use_running_average"), args, strict=False)) | kwargs
    if layer.use_running_average or given.get("use_running_average"):
        return call(**given)
    if current_mode().training is False:
        raise ConfigError(
            f"the Linen layer {layer.name} would make a row's action depend on the rows beside it; "
            "give it use_running_average=not inputs.training"
        )
    return call(**given if given.get("mask") is not None else given | {"mask": statistics_mask(given["x"])})


def adapt(module: nnx.Module) -> None:
    """Readies a newly built network's layers, and leaves them in the mode of greedy acting."""
    for _, layer in nnx.iter_modules(module):
        for own, adapted in ((nnx.BatchNorm, _BatchNorm), (nnx.bridge.ToNNX, _ToNNX)):
            if isinstance(layer, own) and not isinstance(layer, adapted):
                object.__setattr__(layer, "__class__", adapted if type(layer) is own else _both(type(layer), adapted))
        if isinstance(layer, _DROPOUTS) and layer.rngs is None and layer.deterministic:
            setattr(layer, _STAYS_OFF, True)
        elif isinstance(layer, nnx.Dropout) and layer.rngs is None and layer.rate:
            layer.rngs = nnx.RngStream(0, tag=layer.rng_collection)
    set_mode(module, GREEDY)


@functools.cache
def _both(users: type, adapted: type) -> type:
    """In this order, so that the user's subclass reaches the adapted layer through `super()`."""
    return type(users.__name__, (users, adapted), {})


def has_dropout(module: nnx.Module) -> bool:
    return any(
        layer.rate if isinstance(layer, nnx.Dropout) else layer.dropout_rate
        for _, layer in nnx.iter_modules(module)
        if isinstance(layer, _DROPOUTS) and _STAYS_OFF not in vars(layer)
    )


def set_mode(module: nnx.Module, mode: Mode) -> None:
    """Sets the flags that Flax's layers go by, and seeds each stream of random numbers apart."""
    for _, layer in nnx.iter_modules(module):
        own = vars(layer)
        flags = {"use_running_average": not mode.training, "update_stats": bool(mode.training)}
        if isinstance(layer, _DROPOUTS):
            flags["deterministic"] = _STAYS_OFF in own or not (mode.training and mode.dropout)
        elif any(isinstance(value, nnx.Rngs | nnx.RngStream) for value in own.values()):
            flags["deterministic"] = mode.key is None  # In a layer without rngs, the name may mean anything.
        for name in flags.keys() & own.keys():
            setattr(layer, name, flags[name])
    if mode.key is None:
        return
    streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]
    for index, stream in enumerate(streams):
        stream.key.set_value(jax.random.split(jax.random.fold_in(mode.key, _FIRST_STREAM + index), stream.key.shape))
        stream.count.set_value(jnp.zeros(stream.count.shape, stream.count.dtype))
