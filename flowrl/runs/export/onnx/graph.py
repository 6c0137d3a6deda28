"""Builds an ONNX graph, one node at a time."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from flowrl.trees import Array

OPSET = 18

BOOL, FLOAT, INT32, INT64 = (np.dtype(kind) for kind in (np.bool_, np.float32, np.int32, np.int64))


class UnconvertibleError(Exception):
    """Its text names what the program does that no rule converts."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A value in the graph.

    Attributes:
        constant: Its entries, if they are fixed.
        unexpanded: If it only repeats a smaller tensor, that one, for the nodes that broadcast by themselves.
    """

    name: str
    dtype: np.dtype
    constant: Array | None = None
    unexpanded: Tensor | None = None


Operand: TypeAlias = Tensor | Sequence[int]
"""A list is a constant of int64, as ONNX takes shapes and axes."""

Rule: TypeAlias = Callable[..., Tensor | list[Tensor]]
"""`rule(graph, operation, *operands)` adds the nodes for one StableHLO operation, and returns its results."""


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which the graph holds a program's values. Runtimes have few operations for any other."""
    if jnp.issubdtype(dtype, jnp.floating):
        return FLOAT
    return dtype if dtype in (BOOL, INT32) else INT32 if dtype.itemsize < 4 else INT64


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """The nodes of a model, or those of a loop's body or a branch, which can read the tensors of the `outer` graph."""

    def __init__(self, outer: Graph | None = None) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._is_inner = outer is not None
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count()
        self._constants: dict[str, Array] = outer._constants if outer else {}

    def input(self, dtype: DTypeLike, shape: Sequence[int | str] | None = None, name: str | None = None) -> Tensor:
        tensor = Tensor(name or self._name("input"), np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(tensor.name, element_type(dtype), shape))
        return tensor

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> Tensor:
        name, array = self._name("constant"), np.asarray(value).astype(dtype)
        self._constants[name] = array
        return Tensor(name, array.dtype, constant=array)

    def node(self, kind: str, *inputs: Operand, dtype: DTypeLike | None = None, **attributes: object) -> Tensor:
        """Adds a node with one output, which by default has the dtype of its first input."""
        first = self._tensor(inputs[0])
        return self.nodes(kind, [first, *inputs[1:]], [first.dtype if dtype is None else dtype], **attributes)[0]

    def nodes(
        self, kind: str, inputs: Sequence[Operand | None], dtypes: Sequence[DTypeLike], **attributes: object
    ) -> list[Tensor]:
        """Adds a node with an output for each dtype. An optional input that is left out is None."""
        outputs = [Tensor(self._name(kind.lower()), np.dtype(dtype)) for dtype in dtypes]
        names = ["" if one is None else self._tensor(one).name for one in inputs]
        node = helper.make_node(kind, names, [output.name for output in outputs])
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self._nodes.append(node)
        return outputs

    def cast(self, tensor: Tensor, dtype: DTypeLike) -> Tensor:
        return tensor if tensor.dtype == dtype else self.node("Cast", tensor, dtype=dtype, to=element_type(dtype))

    def where(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        if yes.dtype == BOOL:
            return self.cast(self.where(condition, self.cast(yes, INT32), self.cast(no, INT32)), BOOL)
        return self.node("Where", condition, yes, no, dtype=yes.dtype)

    def reshape(self, tensor: Tensor, shape: Sequence[int | None]) -> Tensor:
        """One size may be None, and is then whatever is left."""
        return self.node("Reshape", tensor, [-1 if size is None else size for size in shape], allowzero=int(0 in shape))

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        return tensor if list(order) == sorted(order) else self.node("Transpose", tensor, perm=list(order))

    def place(self, tensor: Tensor, axes: Sequence[int], rank: int) -> Tensor:
        """Makes the tensor's axes the given ones among `rank` axes. The others have the size 1."""
        tensor = self.transpose(tensor, np.argsort(axes).tolist())
        added = [axis for axis in range(rank) if axis not in axes]
        return self.node("Unsqueeze", tensor, added) if added else tensor

    def shape(self, tensor: Tensor) -> Tensor:
        return self.node("Shape", tensor, dtype=INT64)

    def entry(self, tensor: Tensor, index: int, axis: int = 0) -> Tensor:
        """One entry along an axis, without that axis."""
        return self.node("Gather", tensor, self.constant(index, INT64), axis=axis)

    def count_along(self, shape: Tensor, axis: int, rank: int) -> Tensor:
        """0, 1, 2 and so on along one axis of that shape. Its other axes have the size 1."""
        counts = self.node("Range", self.constant(0, INT64), self.entry(shape, axis), self.constant(1, INT64))
        return self.place(counts, [axis], rank)

    def finish(
        self, outputs: Sequence[Tensor], named: Mapping[str, Sequence[int | str]] | None = None
    ) -> onnx.GraphProto:
        """The graph of what the outputs need. `named` has their names and shapes, which an inner graph does without."""
        described = list(named.items()) if named else [(self._name("output"), None) for _ in outputs]
        infos = []
        for tensor, (name, shape) in zip(outputs, described, strict=True):
            self._nodes.append(helper.make_node("Identity", [tensor.name], [name]))
            infos.append(helper.make_tensor_value_info(name, element_type(tensor.dtype), shape))
        needed, kept = {info.name for info in infos}, []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(_reads(node))
        constants = {} if self._is_inner else self._constants
        initializers = [numpy_helper.from_array(array, name) for name, array in constants.items() if name in needed]
        return helper.make_graph(kept[::-1], self._name("graph"), self._inputs, infos, initializers)

    def _tensor(self, operand: Operand) -> Tensor:
        return operand if isinstance(operand, Tensor) else self.constant(operand, INT64)

    def _name(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)
