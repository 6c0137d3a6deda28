"""The layers that the built-in networks are made of."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from flowrl.errors import ConfigError, check_count, quoted
from flowrl.limits import MAX_LAYERS, MAX_UNITS, check_memory
from flowrl.policies.timeline import Timeline
from flowrl.trees import Tree

RELU_GAIN = math.sqrt(2)


class MLP(nnx.Module):
    """Linear layers with an activation between them.

    It takes [N, ...], flattens each row to `sizes[0]` numbers, and returns `[N, sizes[-1]]`.

    Args:
        sizes: The sizes of the input, of each hidden layer and of the output.
        rngs: The random numbers for the initial weights, which are drawn with the variance `gain**2 / inputs`.
        activation: The function that follows every layer but the last.
        gain: The scale of the hidden layers' initial weights.
        output_gain: The scale of the last layer's initial weights.
        layer: Makes each linear layer, as `nnx.Linear` and `NoisyLinear` do.
        norm: Makes a normalization, such as `nnx.LayerNorm`, to go between each hidden layer and its activation. It is
            called as `norm(size, rngs=rngs)`.
        input_norm: Makes a normalization, such as `BatchRenorm`, for the input of every layer, the first included.

    Raises:
        ConfigError: There are too many layers, a size is out of range, or the weights would not fit in memory.
    """

    _has_norms = _has_input_norms = False

    def __init__(
        self,
        sizes: Sequence[int],
        rngs: nnx.Rngs,
        *,
        activation: Callable[[jax.Array], jax.Array] = jax.nn.relu,
        gain: float = 1.0,
        output_gain: float = 1.0,
        layer: Callable[..., nnx.Module] = nnx.Linear,
        norm: Callable[..., nnx.Module] | None = None,
        input_norm: Callable[..., nnx.Module] | None = None,
    ) -> None:
        _check_sizes(sizes)
        gains = [gain] * (len(sizes) - 2) + [output_gain]
        self.layers: Tree = nnx.List(
            layer(inputs, outputs, kernel_init=_scaled_uniform(scale), rngs=rngs)
            for (inputs, outputs), scale in zip(itertools.pairwise(sizes), gains, strict=True)
        )
        self.activation = activation
        # Only where they are asked for, since a subclass may have attributes of these names.
        self._has_norms, self._has_input_norms = norm is not None, input_norm is not None
        if norm is not None:
            self.norms: Tree = nnx.List(norm(size, rngs=rngs) for size in sizes[1:-1])
        if input_norm is not None:
            self.input_norms: Tree = nnx.List(input_norm(size, rngs=rngs) for size in sizes[:-1])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(x.shape[0], -1)
        for index, layer in enumerate(self.layers):
            if index:
                x = self.activation(self.norms[index - 1](x) if self._has_norms else x)
            x = layer(self.input_norms[index](x) if self._has_input_norms else x)
        return x


class NatureCNN(nnx.Module):
    """Three convolutions and a layer of 512 (Mnih et al., 2015), for images of `shape` [height, width, channels]."""

    MIN_SIDE = 36
    size = 512

    def __init__(self, shape: Sequence[int], rngs: nnx.Rngs, *, layer_norm: bool = False) -> None:
        height, width, channels = shape
        if min(height, width) < self.MIN_SIDE:
            raise ConfigError(
                f"the Nature CNN needs images of at least {self.MIN_SIDE} pixels a side, not {height} x {width}; "
                "set cnn to impala"
            )
        self.convolutions = nnx.List[nnx.Conv]()
        for outputs, side, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            self.convolutions.append(_convolution(channels, outputs, side, rngs, strides=stride, padding="VALID"))
            height, width, channels = (height - side) // stride + 1, (width - side) // stride + 1, outputs
        self.dense = MLP((height * width * channels, self.size), rngs, output_gain=RELU_GAIN)
        self.norms = _layer_norms((32, 64, 64, self.size), rngs, layer_norm)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer, norm in zip((*self.convolutions, self.dense), self.norms, strict=True):
            x = jax.nn.relu(norm(layer(x)))
        return x


class ImpalaCNN(nnx.Module):
    """Three stages of a convolution, a pooling and two residual blocks, and a layer of 256 (Espeholt et al., 2018)."""

    size = 256

    def __init__(self, shape: Sequence[int], rngs: nnx.Rngs, *, layer_norm: bool = False) -> None:
        height, width, channels = shape
        self.stages = nnx.List[nnx.List[nnx.Conv]]()
        for outputs in (16, 32, 32):
            inputs = [channels] + [outputs] * 4
            self.stages.append(nnx.List(_convolution(size, outputs, 3, rngs, gain=1.0) for size in inputs))
            height, width, channels = -(-height // 2), -(-width // 2), outputs
        self.dense = MLP((height * width * channels, self.size), rngs)
        self.norms = _layer_norms((16, 32, 32, self.size), rngs, layer_norm)

    def __call__(self, x: jax.Array) -> jax.Array:
        for (entry, *blocks), norm in zip(self.stages, self.norms, strict=False):
            x = norm(nnx.max_pool(entry(x), (3, 3), (2, 2), "SAME"))
            for first, second in zip(blocks[::2], blocks[1::2], strict=True):
                x = x + second(jax.nn.relu(first(jax.nn.relu(x))))
        return jax.nn.relu(self.norms[-1](self.dense(jax.nn.relu(x))))


class Memory(nnx.Module):
    """An LSTM (Hochreiter and Schmidhuber, 1997) or a GRU (Cho et al., 2014) with `size` units.

    Given a `Timeline` for its state, it takes all the rows of a batch at once, so that only the cell is in the loop.
    """

    def __init__(self, kind: Literal["lstm", "gru"], inputs: int, size: int, rngs: nnx.Rngs) -> None:
        if kind not in ("lstm", "gru"):
            raise ConfigError(f"memory must be 'lstm', 'gru' or 'none', not {kind!r}")
        self.kind, self.size = kind, check_count("the network", "memory_size", size, maximum=MAX_UNITS)
        gates = (4 if kind == "lstm" else 3) * size
        check_memory(f"the weights for memory_size={size}", 4 * (inputs + size) * gates, "lower memory_size")
        self.from_input = nnx.Linear(inputs, gates, kernel_init=_scaled_uniform(1.0), rngs=rngs)
        self.from_state = nnx.Linear(size, gates, use_bias=False, kernel_init=_scaled_uniform(1.0), rngs=rngs)

    def initial_state(self) -> dict[str, jax.Array]:
        return {name: jnp.zeros(self.size) for name in (("cell", "hidden") if self.kind == "lstm" else ("hidden",))}

    def __call__(self, x: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        """The output and the next state."""
        driven = self.from_input(x)
        if isinstance(state, Timeline):
            by_time = driven.reshape(*state.is_first.shape, -1)
            states = state.scan(lambda before, row: (self._advance(before, row),) * 2, self.initial_state(), by_time)
            after = jax.tree.map(lambda leaf: leaf.reshape(-1, self.size), states)
        else:
            after = self._advance(state, driven)
        return after["hidden"], after

    def _advance(self, state: dict[str, jax.Array], driven: jax.Array) -> dict[str, jax.Array]:
        recalled = self.from_state(state["hidden"])
        if self.kind == "lstm":
            admit, keep, emit, new = jnp.split(driven + recalled, 4, axis=-1)
            # The 1 makes a fresh cell remember, so that gradients reach back from the start (Gers et al., 2000).
            cell = jax.nn.sigmoid(keep + 1) * state["cell"] + jax.nn.sigmoid(admit) * jnp.tanh(new)
            return {"cell": cell, "hidden": jax.nn.sigmoid(emit) * jnp.tanh(cell)}
        cut = 2 * self.size
        read, keep = jnp.split(jax.nn.sigmoid(driven[:, :cut] + recalled[:, :cut]), 2, axis=-1)
        new = jnp.tanh(driven[:, cut:] + read * recalled[:, cut:])
        return {"hidden": keep * state["hidden"] + (1 - keep) * new}


def _check_sizes(sizes: Sequence[int]) -> None:
    if len(hidden := sizes[1:-1]) > MAX_LAYERS:
        raise ConfigError(f"the network: hidden_sizes may have at most {MAX_LAYERS:,} layers, not {len(hidden):,}")
    for size in hidden:
        check_count("the network", "hidden_sizes", size, minimum=0, maximum=MAX_UNITS)
    weights = sum(int(inputs) * int(outputs) for inputs, outputs in itertools.pairwise(sizes))
    check_memory(
        f"the {weights:,} weights of layers of the sizes {quoted(tuple(sizes))}", 4 * weights, "lower hidden_sizes"
    )


def _layer_norms(sizes: Sequence[int], rngs: nnx.Rngs, wanted: bool) -> nnx.List[Callable[[jax.Array], jax.Array]]:
    return nnx.List(nnx.LayerNorm(size, rngs=rngs) if wanted else jax.nn.identity for size in sizes)


def _convolution(
    inputs: int, outputs: int, side: int, rngs: nnx.Rngs, *, gain: float = RELU_GAIN, **options: Any
) -> nnx.Conv:
    return nnx.Conv(inputs, outputs, (side, side), kernel_init=_scaled_uniform(gain), rngs=rngs, **options)


def _scaled_uniform(gain: float) -> jax.nn.initializers.Initializer:
    return jax.nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")
