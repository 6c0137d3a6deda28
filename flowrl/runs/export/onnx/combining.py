"""Rules for the operations that combine many entries: products, convolutions, reductions, pooling and sorting."""

from __future__ import annotations

import string

import numpy as np

from flowrl.runs.export.onnx.elementwise import as_numbers
from flowrl.runs.export.onnx.graph import INT64, Graph, Rule, Tensor, UnconvertibleError, working_dtype
from flowrl.runs.export.onnx.layout import fixed, pad, padded_places, reverse, take
from flowrl.runs.export.onnx.stablehlo import Block, Operation

_REDUCTIONS = {
    "add": ("ReduceSum", "Add"),
    "multiply": ("ReduceProd", "Mul"),
    "maximum": ("ReduceMax", "Max"),
    "minimum": ("ReduceMin", "Min"),
}
_OF_BOOLEANS = {"or": _REDUCTIONS["maximum"], "and": _REDUCTIONS["minimum"]}


def _dot(graph: Graph, operation: Operation, left: Tensor, right: Tensor) -> Tensor:
    left, right = (as_numbers(graph, graph.cast(one, working_dtype(operation.result.dtype))) for one in (left, right))
    left_rank, right_rank = (len(operand.shape) for operand in operation.operands)
    left_batch, right_batch, left_summed, right_summed = (
        operation.attributes[f"{side}_{kind}_dimensions"]
        for kind in ("batching", "contracting")
        for side in ("lhs", "rhs")
    )
    if not left_batch and (left_summed, right_summed, right_rank) == ([left_rank - 1], [0], 2):
        return graph.node("MatMul", left, right)
    letters = string.ascii_lowercase
    shared = dict(zip(right_batch + right_summed, left_batch + left_summed, strict=True))
    on_left, on_right = letters[:left_rank], [letters[shared.get(at, left_rank + at)] for at in range(right_rank)]
    result = [on_left[axis] for axis in left_batch]
    result += [letter for letter in on_left if letter not in on_right]
    result += [letter for letter in on_right if letter not in on_left]
    return graph.node("Einsum", left, right, equation=f"{on_left},{''.join(on_right)}->{''.join(result)}")


def _convolution(graph: Graph, operation: Operation, images: Tensor, kernel: Tensor) -> Tensor:
    given = operation.attributes
    if given["batch_group_count"] != 1:
        raise UnconvertibleError("with groups of rows")

    def order(of: str, first: str, second: str) -> list[int]:
        return [given[f"{of}_{first}_dimension"], given[f"{of}_{second}_dimension"], *given[f"{of}_spatial_dimensions"]]

    image_order = order("input", "batch", "feature")
    images = graph.transpose(images, image_order)
    kernel = graph.transpose(kernel, order("kernel", "output_feature", "input_feature"))
    kernel = reverse(graph, kernel, [2 + at for at, flag in enumerate(given.get("window_reversal", ())) if flag])
    ones = [1] * (len(image_order) - 2)
    padding, spread = given.get("padding", np.zeros((len(ones), 2), int)), given.get("lhs_dilation", ones)
    if padding.min() < 0 or spread != ones:  # As in a transposed convolution.
        amounts = [(0, 0, 0)] * 2 + [(*edges, step - 1) for edges, step in zip(padding.tolist(), spread, strict=True)]
        shape = tuple(operation.operands[0].shape[axis] for axis in image_order)
        images, padding = pad(graph, images, shape, graph.constant(0, images.dtype), amounts), 0 * padding
    result = graph.node(
        "Conv",
        images,
        kernel,
        strides=given.get("window_strides", ones),
        dilations=given.get("rhs_dilation", ones),
        pads=padding.T.ravel().tolist(),
        group=given["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(order("output", "batch", "feature")).tolist())


def _reduction(block: Block) -> tuple[str, str]:
    """The nodes that do what the block does: over an axis, and to two tensors."""
    known = _REDUCTIONS | (_OF_BOOLEANS if block.results[0].dtype == bool else {})
    only, *others = block.operations
    if others or only.name not in known or set(only.operands) != set(block.arguments):
        raise UnconvertibleError("with a function of its own")
    return known[only.name]


def _with_start(graph: Graph, kind: str, reduced: Tensor, start: Tensor) -> Tensor:
    neutral = {"Add": 0, "Mul": 1, "Max": -np.inf, "Min": np.inf}[kind]
    if start.constant is not None and start.constant == neutral:
        return reduced
    return graph.node(kind, reduced, as_numbers(graph, start))


def _reduce(graph: Graph, operation: Operation, tensor: Tensor, *others: Tensor) -> Tensor | list[Tensor]:
    axes, (block,), tensor = operation.attributes["dimensions"], operation.blocks, as_numbers(graph, tensor)
    if len(operation.results) == 1:
        over_axes, pairwise = _reduction(block)
        reduced = graph.node(over_axes, tensor, axes, keepdims=0, noop_with_empty_axes=1)
        return _with_start(graph, pairwise, reduced, others[0])
    # `argmax` and `argmin` reduce the values with their positions, and begin by comparing two values.
    first = block.operations[0]
    kind = {"GT": "Max", "LT": "Min"}.get(first.attributes.get("comparison_direction", ""))
    if kind is None or len(axes) != 1 or len(operation.results) != 2 or first.operands != block.arguments[::2]:
        raise UnconvertibleError("with a function of its own")
    position = graph.node(f"Arg{kind}", tensor, dtype=INT64, axis=axes[0], keepdims=1)
    picked = (graph.node("GatherElements", one, position, axis=axes[0]) for one in (tensor, others[0]))
    return [graph.node("Squeeze", one, axes) for one in picked]


def _reduce_window(graph: Graph, operation: Operation, tensor: Tensor, *starts: Tensor) -> Tensor:
    """Pooling and running sums. A window is reduced along one axis after another."""
    over_axes, pairwise = _reduction(operation.blocks[0])
    shape, given = operation.operands[0].shape, operation.attributes
    sizes, strides, spreads, steps = (
        given.get(name, [1] * len(shape))
        for name in ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    )
    tensor, start = as_numbers(graph, tensor), as_numbers(graph, starts[0])
    for axis, (low, high) in enumerate(given.get("padding", np.zeros((len(shape), 2), int))):
        if (sizes[axis], strides[axis], spreads[axis], low, high) == (1, 1, 1, 0, 0):
            continue
        padded = padded_places(fixed(shape[axis]), low, high, spreads[axis] - 1)
        firsts = strides[axis] * np.arange(fixed(operation.result.shape[axis]))
        windows = take(
            graph, tensor, axis, padded[firsts[:, None] + steps[axis] * np.arange(sizes[axis])], start, len(shape)
        )
        tensor = graph.node(over_axes, windows, [axis + 1], keepdims=0)
    return _with_start(graph, pairwise, tensor, starts[0])


def _sort(graph: Graph, operation: Operation, *tensors: Tensor) -> list[Tensor]:
    (block,), axis = operation.blocks, operation.attributes["dimension"]
    direction = block.operations[-1].attributes.get("comparison_direction")
    if direction not in ("GT", "LT") or not set(block.reads()).isdisjoint(block.arguments[2:]):
        raise UnconvertibleError("by several keys")
    keys, size = as_numbers(graph, tensors[0]), fixed(operation.result.shape[axis])
    _, order = graph.nodes("TopK", [keys, [size]], [keys.dtype, INT64], axis=axis, largest=int(direction == "GT"))
    return [graph.node("GatherElements", tensor, order, axis=axis) for tensor in tensors]


RULES: dict[str, Rule] = {
    "convolution": _convolution,
    "dot_general": _dot,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "sort": _sort,
}
