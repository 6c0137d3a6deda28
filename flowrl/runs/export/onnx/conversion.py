"""Converts a program's operations to ONNX nodes, each by its rule. Loops and branches are converted here."""

from __future__ import annotations

from collections.abc import Sequence

from flowrl.runs.export.onnx import combining, elementwise, indexing, layout
from flowrl.runs.export.onnx.graph import BOOL, INT64, Graph, Tensor, UnconvertibleError, working_dtype
from flowrl.runs.export.onnx.stablehlo import Block, Operation, Value

RULES = combining.RULES | elementwise.RULES | indexing.RULES | layout.RULES


def convert(graph: Graph, program: Block, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Adds the program's nodes to the graph, and returns its results, in their working dtypes.

    Raises:
        UnconvertibleError: With the names of the operations that have no rule, or of one that its rule refuses.
    """
    if unknown := _without_rule(program):
        raise UnconvertibleError(f"the operation{'s' * (len(unknown) > 1)} {', '.join(map(repr, sorted(unknown)))}")
    given = [_as_value(graph, tensor, value) for tensor, value in zip(arguments, program.arguments, strict=True)]
    return _Converter().block(graph, program, given)


def _without_rule(block: Block) -> set[str]:
    """A rule reads its operation's blocks itself, so only those of loops and branches are searched."""
    names: set[str] = set()
    for operation in block.operations:
        if operation.name in ("while", "case"):
            names.update(*map(_without_rule, operation.blocks))
        elif operation.name not in RULES:
            names.add(operation.name)
        elif any(value.dtype == object for value in operation.results):
            names.add(f"{operation.name} of complex or 8-bit floating-point numbers")
    return names


def _as_value(graph: Graph, tensor: Tensor, value: Value) -> Tensor:
    """The tensor in the value's working dtype. A narrower value first rounds or wraps around, as it does in XLA."""
    working = working_dtype(value.dtype)
    if value.dtype.itemsize < working.itemsize:
        tensor = graph.cast(tensor, value.dtype)
    return graph.cast(tensor, working)


class _Converter:
    def __init__(self) -> None:
        self._tensors: dict[Value, Tensor] = {}

    def block(self, graph: Graph, block: Block, arguments: Sequence[Tensor]) -> list[Tensor]:
        self._tensors.update(zip(block.arguments, arguments, strict=True))
        for operation in block.operations:
            results = self._operation(graph, operation, [self._tensors[operand] for operand in operation.operands])
            for value, tensor in zip(operation.results, results, strict=True):
                only_moved = operation.name in layout.RULES and tensor.dtype == working_dtype(value.dtype)
                self._tensors[value] = tensor if only_moved else _as_value(graph, tensor, value)
        return [self._tensors[result] for result in block.results]

    def _operation(self, graph: Graph, operation: Operation, operands: list[Tensor]) -> list[Tensor]:
        if operation.name == "while":
            return self._loop(graph, operation, operands)
        if operation.name == "case":
            return self._branch(graph, operation, operands[0], 0)
        if operation.name in elementwise.RULES:
            pairs = zip(operands, operation.operands, strict=True)
            if any(not tensor.unexpanded and value.shape == operation.result.shape for tensor, value in pairs):
                operands = [tensor.unexpanded or tensor for tensor in operands]  # That one gives the result's shape.
        try:
            results = RULES[operation.name](graph, operation, *operands)
        except UnconvertibleError as error:
            raise UnconvertibleError(f"the operation {operation.name!r} {error}") from None
        return [results] if isinstance(results, Tensor) else results

    def _loop(self, graph: Graph, operation: Operation, first: list[Tensor]) -> list[Tensor]:
        condition, body = operation.blocks
        (begins,), inner = self.block(graph, condition, first), Graph(graph)
        inner.input(INT64, ())  # ONNX hands the body the number of its turn, and the condition.
        inner.input(BOOL, ())
        carried = self.block(inner, body, [inner.input(tensor.dtype) for tensor in first])
        finished = inner.finish([*self.block(inner, condition, carried), *carried])
        return graph.nodes("Loop", [None, begins, *first], [tensor.dtype for tensor in first], body=finished)

    def _branch(self, graph: Graph, operation: Operation, index: Tensor, number: int) -> list[Tensor]:
        """The results of the block of that number if the index names it or it is the last, or else of a later one."""
        if number == len(operation.blocks) - 1:
            return self.block(graph, operation.blocks[number], [])
        this, later = Graph(graph), Graph(graph)
        return graph.nodes(
            "If",
            [graph.node("Equal", index, graph.constant(number, index.dtype), dtype=BOOL)],
            [working_dtype(result.dtype) for result in operation.results],
            then_branch=this.finish(self.block(this, operation.blocks[number], [])),
            else_branch=later.finish(self._branch(later, operation, index, number + 1)),
        )
