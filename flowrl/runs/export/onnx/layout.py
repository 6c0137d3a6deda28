"""Rules for the operations that make arrays, or move their entries to fixed places.

Where the number of rows enters a shape, StableHLO has a `dynamic_` form of the operation, with the sizes as an operand.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from flowrl.runs.export.onnx.graph import FLOAT, INT64, Graph, Rule, Tensor, UnconvertibleError, working_dtype
from flowrl.runs.export.onnx.stablehlo import Operation, Shape


def fixed(size: int | None) -> int:
    """The size of an axis along which rows would meet, which therefore cannot be theirs."""
    if size is None:
        raise UnconvertibleError("along the axis of the rows")
    return size


def take(graph: Graph, tensor: Tensor, axis: int, places: np.ndarray, filler: Tensor, rank: int) -> Tensor:
    """The entries at these places along an axis, and the filler where a place is -1."""
    taken = graph.node("Gather", tensor, graph.constant(np.maximum(places, 0), INT64), axis=axis)
    if places.min(initial=0) >= 0:
        return taken
    inside = (places >= 0).reshape(*places.shape, *[1] * (rank - 1 - axis))
    return graph.where(graph.constant(inside, bool), taken, filler)


def padded_places(size: int, low: int, high: int, interior: int) -> np.ndarray:
    """Where each entry of a padded axis comes from, or -1. Negative padding crops."""
    length = max(0, (size - 1) * (interior + 1) + 1)
    spread = np.arange(-low, length + high)
    return np.where((spread >= 0) & (spread < length) & (spread % (interior + 1) == 0), spread // (interior + 1), -1)


def pad(graph: Graph, tensor: Tensor, shape: Shape, filler: Tensor, amounts: Sequence[Sequence[int]]) -> Tensor:
    """`amounts` has, for each axis, how many entries to put before it, after it, and between its entries."""
    if tensor.dtype == FLOAT and all(min(low, high) >= 0 == interior for low, high, interior in amounts):
        return graph.node("Pad", tensor, [amount[side] for side in (0, 1) for amount in amounts], filler)
    for axis, amount in enumerate(amounts):
        if any(amount):
            tensor = take(graph, tensor, axis, padded_places(fixed(shape[axis]), *amount), filler, len(shape))
    return tensor


def reverse(graph: Graph, tensor: Tensor, axes: Sequence[int]) -> Tensor:
    count = len(axes)
    return graph.node("Slice", tensor, [-1] * count, [-(2**62)] * count, axes, [-1] * count) if axes else tensor


def _sizes(graph: Graph, shape: Shape, given: Tensor | None) -> Tensor:
    return graph.constant([fixed(size) for size in shape], INT64) if given is None else graph.cast(given, INT64)


def _constant(graph: Graph, operation: Operation) -> Tensor:
    return graph.constant(operation.attributes["value"], working_dtype(operation.result.dtype))


def _iota(graph: Graph, operation: Operation, sizes: Tensor | None = None) -> Tensor:
    shape = operation.result.shape
    sizes = _sizes(graph, shape, sizes)
    return graph.node("Expand", graph.count_along(sizes, operation.attributes["iota_dimension"], len(shape)), sizes)


def _broadcast(graph: Graph, operation: Operation, tensor: Tensor, sizes: Tensor | None = None) -> Tensor:
    axes, shape = operation.attributes["broadcast_dimensions"], operation.result.shape
    own = dict(zip(axes, operation.operands[0].shape, strict=True))
    if tuple(own.get(axis, 1) for axis in range(len(shape))) == shape:
        return graph.place(tensor, axes, len(shape))
    unexpanded = graph.place(tensor.unexpanded or tensor, axes, len(shape))
    return dataclasses.replace(graph.node("Expand", unexpanded, _sizes(graph, shape, sizes)), unexpanded=unexpanded)


def _reshape(graph: Graph, operation: Operation, tensor: Tensor, sizes: Tensor | None = None) -> Tensor:
    shape = operation.result.shape
    if shape.count(None) + (0 in shape) <= 1:
        return graph.reshape(tensor, shape)
    return graph.node("Reshape", tensor, _sizes(graph, shape, sizes), allowzero=1)


def _slice(graph: Graph, operation: Operation, tensor: Tensor, *given: Tensor) -> Tensor:
    if not (rank := len(operation.result.shape)):
        return tensor
    starts, limits, strides = [graph.cast(one, INT64) for one in given] or [
        operation.attributes[name] for name in ("start_indices", "limit_indices", "strides")
    ]
    return graph.node("Slice", tensor, starts, limits, range(rank), strides)


def _pad(graph: Graph, operation: Operation, tensor: Tensor, filler: Tensor) -> Tensor:
    amounts = (operation.attributes[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return pad(graph, tensor, operation.operands[0].shape, filler, list(zip(*amounts, strict=True)))


def _unchanged(graph: Graph, operation: Operation, *tensors: Tensor) -> list[Tensor]:
    return list(tensors)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("broadcast_in_dim", "dynamic_broadcast_in_dim"), _broadcast),
    **dict.fromkeys(("iota", "dynamic_iota"), _iota),
    **dict.fromkeys(("reshape", "dynamic_reshape"), _reshape),
    **dict.fromkeys(("slice", "real_dynamic_slice"), _slice),
    **dict.fromkeys(("optimization_barrier", "sharding_constraint"), _unchanged),
    "concatenate": lambda graph, operation, *parts: graph.node(
        "Concat", *parts, axis=operation.attributes["dimension"]
    ),
    "constant": _constant,
    "get_dimension_size": lambda graph, operation, x: graph.entry(graph.shape(x), operation.attributes["dimension"]),
    "pad": _pad,
    "reverse": lambda graph, operation, x: reverse(graph, x, operation.attributes["dimensions"]),
    "transpose": lambda graph, operation, x: graph.transpose(x, operation.attributes["permutation"]),
}
