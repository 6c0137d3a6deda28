"""Rules for the operations that read or write entries at computed places, as an embedding does.

Each works out, for every entry that it moves, that entry's place in the flattened array.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from flowrl.runs.export.onnx.elementwise import as_numbers
from flowrl.runs.export.onnx.graph import BOOL, INT64, Graph, Rule, Tensor, UnconvertibleError
from flowrl.runs.export.onnx.stablehlo import Operation

_COMBINATIONS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min", "or": "add", "and": "mul"}


class _Windows(NamedTuple):
    """How the axes of the entries that a gather or a scatter moves relate to those of the array and of the indices.

    Attributes:
        window_axes: The moved entries' axes that run within a window. Their others run along the indices.
        dropped: The array's axes in which a window is one entry, and has no axis.
        array_batch: The array's axes that run along `index_batch`, which are axes of the indices.
        indexed: The array's axis for each component of an index.
        component_axis: The axis of the indices that holds those components.
    """

    window_axes: list[int]
    dropped: list[int]
    array_batch: list[int]
    index_batch: list[int]
    indexed: list[int]
    component_axis: int


def _flat(graph: Graph, places: Sequence[Tensor], array: Tensor, moved: Tensor) -> Tensor:
    """The places in the flattened array, in the shape `moved`, of those along each of its axes."""
    shape, flat = graph.shape(array), graph.constant(0, INT64)
    for axis, place in enumerate(places):
        flat = graph.node("Add", graph.node("Mul", flat, graph.entry(shape, axis)), place)
    return graph.node("Expand", flat, moved)


def _clamped(graph: Graph, start: Tensor, array: Tensor, axis: int, size: Tensor) -> Tensor:
    """Moves a window of that size so that it lies inside the array."""
    last = graph.node("Sub", graph.entry(graph.shape(array), axis), size)
    return graph.node("Min", graph.node("Max", graph.cast(start, INT64), graph.constant(0, INT64)), last)


def _window_places(
    graph: Graph, operation: Operation, windows: _Windows, array: Tensor, indices: Tensor, moved: Tensor, rank: int
) -> tuple[Tensor, Tensor]:
    """The flat places of the moved entries, and whether their window lay inside the array before it was clamped."""
    array_rank, index_rank = (len(operand.shape) for operand in operation.operands[:2])
    index_axes = [axis for axis in range(index_rank) if axis != windows.component_axis]
    along_indices = [axis for axis in range(rank) if axis not in windows.window_axes]
    with_window = [axis for axis in range(array_rank) if axis not in (*windows.dropped, *windows.array_batch)]
    runs_along = dict(zip(with_window, windows.window_axes, strict=True))
    for axis, index_axis in zip(windows.array_batch, windows.index_batch, strict=True):
        runs_along[axis] = along_indices[index_axes.index(index_axis)]
    places = [
        graph.count_along(moved, runs_along[axis], rank) if axis in runs_along else graph.constant(0, INT64)
        for axis in range(array_rank)
    ]
    inside = graph.constant(True, BOOL)
    for component, axis in enumerate(windows.indexed):
        start = indices if len(index_axes) == index_rank else graph.entry(indices, component, windows.component_axis)
        start = graph.place(graph.cast(start, INT64), along_indices, rank)
        size = graph.entry(moved, runs_along[axis]) if axis in runs_along else graph.constant(1, INT64)
        clamped = _clamped(graph, start, array, axis, size)
        inside = graph.node("And", inside, graph.node("Equal", start, clamped, dtype=BOOL))
        places[axis] = graph.node("Add", places[axis], clamped)
    return _flat(graph, places, array, moved), inside


def _gather(graph: Graph, operation: Operation, array: Tensor, indices: Tensor, sizes: Tensor | None = None) -> Tensor:
    names = "offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims start_index_map"
    windows = _Windows(*(operation.attributes[name] for name in (*names.split(), "index_vector_dim")))
    array_rank, index_rank = (len(operand.shape) for operand in operation.operands[:2])
    sizes = graph.constant(operation.attributes["slice_sizes"], INT64) if sizes is None else graph.cast(sizes, INT64)
    window = (axis for axis in range(array_rank) if axis not in (*windows.dropped, *windows.array_batch))
    along_indices = (array_rank + axis for axis in range(index_rank) if axis != windows.component_axis)
    rank = len(operation.result.shape)
    sources = [next(window if axis in windows.window_axes else along_indices) for axis in range(rank)]
    moved = graph.node("Gather", graph.node("Concat", sizes, graph.shape(indices), axis=0), sources)
    places, _ = _window_places(graph, operation, windows, array, indices, moved, rank)
    return graph.node("Gather", graph.reshape(array, [None]), places)


def _scatter(graph: Graph, operation: Operation, *operands: Tensor) -> Tensor:
    (combining,) = operation.blocks
    combination = "none" if combining.results == combining.arguments[1:] else None
    if len(combining.operations) == 1 and set(combining.operations[0].operands) == set(combining.arguments):
        combination = _COMBINATIONS.get(combining.operations[0].name)
    if len(operands) != 3 or combination is None:
        raise UnconvertibleError("with a function of its own")
    array, indices, updates = operands
    names = "update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims"
    keys = (*names.split(), "scattered_dims_to_operand_dims", "index_vector_dim")
    windows, rank = _Windows(*(operation.attributes[key] for key in keys)), len(operation.operands[2].shape)
    places, inside = _window_places(graph, operation, windows, array, indices, graph.shape(updates), rank)
    return _write(graph, array, graph.where(inside, places, graph.constant(-1, INT64)), updates, combination)


def _write(graph: Graph, array: Tensor, places: Tensor, updates: Tensor, combination: str) -> Tensor:
    """An update whose place is -1 is dropped: it goes to a spare entry at the end."""
    entries, updates = (graph.reshape(as_numbers(graph, tensor), [None]) for tensor in (array, updates))
    entries = graph.node("Concat", entries, graph.constant([0], entries.dtype), axis=0)
    entries = graph.node("ScatterElements", entries, graph.reshape(places, [None]), updates, reduction=combination)
    return graph.node("Reshape", graph.node("Slice", entries, [0], [-1]), graph.shape(array))


def _slice_places(graph: Graph, array: Tensor, starts: Sequence[Tensor], moved: Tensor) -> Tensor:
    add = functools.partial(graph.node, "Add")
    places = [
        add(_clamped(graph, start, array, axis, graph.entry(moved, axis)), graph.count_along(moved, axis, len(starts)))
        for axis, start in enumerate(starts)
    ]
    return _flat(graph, places, array, moved)


def _dynamic_slice(graph: Graph, operation: Operation, array: Tensor, *starts: Tensor) -> Tensor:
    places = _slice_places(graph, array, starts, graph.constant(operation.attributes["slice_sizes"], INT64))
    return graph.node("Gather", graph.reshape(array, [None]), places)


def _dynamic_update(graph: Graph, operation: Operation, array: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    return _write(graph, array, _slice_places(graph, array, starts, graph.shape(update)), update, "none")


RULES: dict[str, Rule] = {
    **dict.fromkeys(("gather", "dynamic_gather"), _gather),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "scatter": _scatter,
}
