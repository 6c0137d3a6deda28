"""A policy as an ONNX model: its program, inside all that `ExportedPolicy.act` does before and after the program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib.metadata import version

import gymnasium as gym
import jax
import numpy as np
import onnx
from onnx import helper

from flowrl.envs.previous import Previous
from flowrl.envs.spaces import (
    LeafSpace,
    Space,
    bounds,
    choice_sizes,
    leaf_spaces,
    map_space,
    mask_size,
    middle_and_half_range,
)
from flowrl.runs.export.onnx.conversion import convert
from flowrl.runs.export.onnx.graph import BOOL, FLOAT, INT64, OPSET, Graph, Tensor, UnconvertibleError, working_dtype
from flowrl.runs.export.onnx.stablehlo import read_program
from flowrl.runs.export.policy_file import PolicyFile
from flowrl.trees import Array, Tree

ROWS = "N"
_DOUBLE = np.dtype(np.float64)
_DIGIT = 2**16
"""An integer of the state travels as two digits of this base, since a float32 would round a large one."""


def build_model(file: PolicyFile, exported: jax.export.Exported) -> onnx.ModelProto:
    """The model of the greedy actions. `exported` is the file's program.

    Raises:
        UnconvertibleError: If the program has an operation that no rule converts.
    """
    graph, program = Graph(), read_program(exported)
    greedy, _, *next_state = program.results
    program = program.giving([greedy, *next_state])
    if program.arguments[-1] in set(program.reads()):
        raise UnconvertibleError("random numbers")
    names = (path for path, _ in leaf_spaces(file.observation_space, "obs"))
    obs = map_space(lambda leaf: graph.input(leaf.dtype, (ROWS, *leaf.shape), next(names)), file.observation_space)
    masks = [_mask(graph, file, jax.tree.leaves(obs)[0])] if file.takes_mask else []
    previous = Previous(file.observation_space, file.action_space) if file.observe_previous else None
    initial = [*file.initial_state, *([np.zeros(previous.size, FLOAT)] if previous else [])]
    state, begun = _unpack_state(graph, initial) if initial else ([], graph.constant(False, BOOL))
    if previous:
        reward = graph.reshape(graph.input(FLOAT, (ROWS,), "reward"), (None, 1))
        added: Tree = state.pop(), graph.where(begun, reward, graph.constant(0, FLOAT))
        obs = previous.add(obs, *added)
    weights = [graph.constant(leaf, working_dtype(leaf.dtype)) for leaf in jax.tree.leaves((file.weights, file.level))]
    no_keys = graph.constant(0, INT64)
    flat, *state = convert(graph, program, [*weights, *jax.tree.leaves(obs), *state, *masks, no_keys])
    leaves = leaf_spaces(file.action_space, "action")
    actions = _decode(graph, file.action_space, flat)
    outputs = [graph.reshape(action, (None, *leaf.shape)) for action, (_, leaf) in zip(actions, leaves, strict=True)]
    named: dict[str, Sequence[int | str]] = {path: (ROWS, *leaf.shape) for path, leaf in leaves}
    if previous:
        parts = (_encode(graph, leaf, action) for action, (_, leaf) in zip(actions, leaves, strict=True))
        state.append(graph.node("Concat", *parts, axis=1))
    if initial:
        outputs.append(_pack_state(graph, state, initial, begun))
        named["next_state"] = (ROWS, _state_size(initial))
    return _describe(graph.finish(outputs, named), file)


def _describe(graph: onnx.GraphProto, file: PolicyFile) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
    model.producer_name, model.producer_version = "flowrl", version("flowrl")
    spaces = {"observation_space": str(file.observation_space), "action_space": str(file.action_space)}
    helper.set_model_props(model, {"policy": file.name, "updates": str(file.updates), **spaces})
    return model


def _mask(graph: Graph, file: PolicyFile, obs: Tensor) -> Tensor:
    """An input if the policy was trained with the masks in an env's infos. Otherwise it allows every action."""
    size = mask_size(file.action_space)
    if file.needs_mask:
        return graph.input(BOOL, (ROWS, size), "mask")
    shape = graph.node("Concat", graph.node("Gather", graph.shape(obs), [0]), [size], axis=0)
    return graph.node("Expand", graph.constant(True, BOOL), shape)


def _columns(graph: Graph, tensor: Tensor, start: int, count: int) -> Tensor:
    return graph.node("Slice", tensor, [start], [start + count], [1])


def _is_integer(leaf: Array) -> bool:
    return leaf.dtype.kind in "iu"


def _state_size(initial: Sequence[Array]) -> int:
    return 1 + sum(leaf.size * (1 + _is_integer(leaf)) for leaf in initial)


def _unpack_state(graph: Graph, initial: Sequence[Array]) -> tuple[list[Tensor], Tensor]:
    """The leaves in the input `state`, and whether each row's episode has begun, which its first column says.

    So a caller begins an episode with zeros, whatever the network's own initial state is.
    """
    packed = graph.input(FLOAT, (ROWS, _state_size(initial)), "state")
    begun, leaves, start = graph.cast(_columns(graph, packed, 0, 1), BOOL), [], 1
    for leaf in initial:
        flat, start = _columns(graph, packed, start, leaf.size), start + leaf.size
        if _is_integer(leaf):
            high, start = graph.cast(_columns(graph, packed, start, leaf.size), INT64), start + leaf.size
            flat = graph.node("Add", graph.cast(flat, INT64), graph.node("Mul", high, [_DIGIT]))
        flat = graph.where(begun, flat, graph.constant(leaf.ravel(), flat.dtype))
        leaves.append(graph.reshape(flat, (None, *leaf.shape)))
    return leaves, begun


def _pack_state(graph: Graph, leaves: Sequence[Tensor], initial: Sequence[Array], begun: Tensor) -> Tensor:
    parts = [graph.node("Or", begun, graph.constant(True, BOOL))]
    for tensor, leaf in zip(leaves, initial, strict=True):
        flat = graph.reshape(tensor, (None, leaf.size))
        if _is_integer(leaf):
            flat = graph.cast(flat, INT64)
            low = graph.node("Mod", flat, [_DIGIT])
            parts.append(low)
            flat = graph.node("Div", graph.node("Sub", flat, low), [_DIGIT])
        parts.append(flat)
    return graph.node("Concat", *(graph.cast(part, FLOAT) for part in parts), axis=1)


def _decode(graph: Graph, space: Space, flat: Tensor) -> list[Tensor]:
    """What `ActionDecoder` makes of the policy's actions: each leaf as [N, its entries], in the space's dtype."""
    leaves = [leaf for _, leaf in leaf_spaces(space)]
    flat = graph.reshape(flat, (None, sum(math.prod(leaf.shape) for leaf in leaves)))
    starts, actions = {False: 0, True: len(choice_sizes(space))}, []
    for leaf in leaves:
        is_box, size = isinstance(leaf, gym.spaces.Box), math.prod(leaf.shape)
        entries = _columns(graph, flat, starts[is_box], size)
        starts[is_box] += size
        low, high = (np.ravel(bound) for bound in bounds(leaf))
        if is_box:
            dtype = FLOAT if leaf.dtype == FLOAT else _DOUBLE
            middle, half_range = (graph.constant(array, dtype) for array in middle_and_half_range(low, high))
            values = graph.node("Add", middle, graph.node("Mul", graph.cast(entries, dtype), half_range))
            values = values if leaf.dtype.kind == "f" else graph.node("Round", values)
            values = graph.node(
                "Min", graph.node("Max", values, graph.constant(low, dtype)), graph.constant(high, dtype)
            )
        else:
            values = graph.node("Add", graph.cast(entries, INT64), graph.constant(low, INT64))
        actions.append(graph.cast(values, leaf.dtype))
    return actions


def _encode(graph: Graph, leaf: LeafSpace, action: Tensor) -> Tensor:
    """What `Previous` makes of one leaf of an action: one-hots, or a Box's entries between -1 and 1."""
    low, high = (np.ravel(bound) for bound in bounds(leaf))
    if sizes := choice_sizes(leaf):
        choice = np.repeat(np.arange(len(sizes)), sizes)
        options = np.broadcast_to(low, len(sizes))[choice] + np.concatenate([np.arange(size) for size in sizes])
        chosen = graph.node("Gather", graph.cast(action, INT64), choice.tolist(), axis=1)
        return graph.cast(graph.node("Equal", chosen, options.tolist(), dtype=BOOL), FLOAT)
    middle, half_range = middle_and_half_range(low.astype(_DOUBLE), high.astype(_DOUBLE))
    centred = graph.node("Sub", graph.cast(action, _DOUBLE), graph.constant(middle, _DOUBLE))
    return graph.cast(graph.node("Div", centred, graph.constant(np.where(half_range, half_range, 1), _DOUBLE)), FLOAT)
