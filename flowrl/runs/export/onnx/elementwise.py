"""Rules for the operations that treat each entry alone."""

from __future__ import annotations

import math

import numpy as np

from flowrl.runs.export.onnx.graph import BOOL, FLOAT, INT32, Graph, Rule, Tensor
from flowrl.runs.export.onnx.stablehlo import Operation

_ALIKE = {
    "abs": "Abs",
    "add": "Add",
    "ceil": "Ceil",
    "chlo.erf": "Erf",
    "cosine": "Cos",
    "exponential": "Exp",
    "floor": "Floor",
    "log": "Log",
    "logistic": "Sigmoid",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negate": "Neg",
    "power": "Pow",
    "round_nearest_even": "Round",
    "sign": "Sign",
    "sine": "Sin",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tan": "Tan",
    "tanh": "Tanh",
}
_COMPARISONS = {
    "EQ": "Equal",
    "NE": "Equal",
    "GE": "GreaterOrEqual",
    "GT": "Greater",
    "LE": "LessOrEqual",
    "LT": "Less",
}


def as_numbers(graph: Graph, tensor: Tensor) -> Tensor:
    """ONNX does no arithmetic on booleans. The caller's cast back makes a sum their `or`, as StableHLO has it."""
    return graph.cast(tensor, INT32) if tensor.dtype == BOOL else tensor


def _alike(graph: Graph, operation: Operation, *operands: Tensor) -> Tensor:
    return graph.node(_ALIKE[operation.name], *(as_numbers(graph, operand) for operand in operands))


def _logical(graph: Graph, operation: Operation, *operands: Tensor) -> Tensor:
    return graph.node(("" if operands[0].dtype == BOOL else "Bitwise") + operation.name.title(), *operands)


def _compare(graph: Graph, operation: Operation, left: Tensor, right: Tensor) -> Tensor:
    direction = operation.attributes["comparison_direction"]
    result = graph.node(_COMPARISONS[direction], as_numbers(graph, left), as_numbers(graph, right), dtype=BOOL)
    return graph.node("Not", result) if direction == "NE" else result


def _divide(graph: Graph, operation: Operation, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == FLOAT:
        return graph.node("Div", left, right)
    # A runtime stops at an integer's division by 0, even in a branch that `where` drops. XLA gives -1.
    by_zero = graph.node("Equal", right, graph.constant(0, right.dtype), dtype=BOOL)
    quotient = graph.node("Div", left, graph.where(by_zero, graph.constant(1, right.dtype), right))
    return graph.where(by_zero, graph.constant(-1, left.dtype), quotient)


def _remainder(graph: Graph, operation: Operation, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == FLOAT:
        return graph.node("Mod", left, right, fmod=1)
    return graph.node("Sub", left, graph.node("Mul", _divide(graph, operation, left, right), right))


def _with(graph: Graph, kind: str, tensor: Tensor, number: float, dtype: np.dtype = FLOAT) -> Tensor:
    return graph.node(kind, tensor, graph.constant(number, FLOAT), dtype=dtype)


def _signed_as(graph: Graph, tensor: Tensor, magnitude: Tensor) -> Tensor:
    return graph.node("Mul", graph.node("Sign", tensor), magnitude)


def _atan2(graph: Graph, operation: Operation, y: Tensor, x: Tensor) -> Tensor:
    angle = graph.where(_with(graph, "Equal", y, 0, BOOL), y, graph.node("Atan", graph.node("Div", y, x)))
    turn = graph.where(_with(graph, "Less", y, 0, BOOL), *(graph.constant(way * math.pi, FLOAT) for way in (-1, 1)))
    return graph.where(_with(graph, "Less", x, 0, BOOL), graph.node("Add", angle, turn), angle)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ALIKE, _alike),
    **dict.fromkeys(("and", "not", "or", "xor"), _logical),
    "atan2": _atan2,
    "cbrt": lambda graph, _, x: _signed_as(graph, x, _with(graph, "Pow", graph.node("Abs", x), 1 / 3)),
    "chlo.erfc": lambda graph, _, x: graph.node("Sub", graph.constant(1, FLOAT), graph.node("Erf", x)),
    "clamp": lambda graph, _, low, x, high: graph.node("Min", graph.node("Max", x, low), high),
    "compare": _compare,
    "convert": lambda graph, _, x: x,  # Every rule's results are cast to their dtypes.
    "divide": _divide,
    "exponential_minus_one": lambda graph, _, x: _with(graph, "Sub", graph.node("Exp", x), 1),
    "is_finite": lambda graph, _, x: _with(graph, "Less", graph.node("Abs", x), math.inf, BOOL),
    "log_plus_one": lambda graph, _, x: graph.node("Log", _with(graph, "Add", x, 1)),
    "remainder": _remainder,
    "round_nearest_afz": lambda graph, _, x: _signed_as(
        graph, x, graph.node("Floor", _with(graph, "Add", graph.node("Abs", x), 0.5))
    ),
    "rsqrt": lambda graph, _, x: graph.node("Reciprocal", graph.node("Sqrt", x)),
    "select": lambda graph, _, condition, yes, no: graph.where(condition, yes, no),
}
