"""Reads a compiled program's StableHLO into plain records, with its calls inlined and its unused parts left out.

The operations and their attributes are those of https://openxla.org/stablehlo/spec.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from flowrl.policies import jax_compat
from flowrl.trees import Array

Shape: TypeAlias = tuple[int | None, ...]
"""None stands for a size that depends on the number of rows."""

_Mlir: TypeAlias = Any
"""An object of MLIR's Python bindings."""

KEPT_WHOLE = ("chlo.erf", "chlo.erfc")
"""Composite operations that ONNX has. Any other is replaced by the simpler operations that define it."""

_DTYPES = {"i1": "bool", "bf16": "bfloat16"}
_KINDS = {"f": "float", "i": "int", "ui": "uint"}
_DIMENSION_NUMBERS = {kind: f"{kind.title()}DimensionNumbers" for kind in ("conv", "dot", "gather", "scatter")}


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An operand or a result. One that is not an array of real numbers or booleans has the dtype `object`."""

    shape: Shape
    dtype: np.dtype


class Operation(NamedTuple):
    """Attributes:
    name: Without its dialect, such as `dot_general`. For a call of a library's routine, the routine's name.
    attributes: The fields of its dimension numbers are among them.
    blocks: Its inner functions, such as a loop's condition and body. They may read values from around them.
    """

    name: str
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, Any]
    blocks: list[Block]

    @property
    def result(self) -> Value:
        return self.results[0]


class Block(NamedTuple):
    """A function, whose operations stand in the order in which they can run."""

    arguments: list[Value]
    operations: list[Operation]
    results: list[Value]

    def giving(self, results: Sequence[Value]) -> Block:
        """The block with only these results, and only the operations that they need."""
        needed, kept = set(results), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.results):
                kept.append(operation)
                needed.update(operation.operands, *(block.reads() for block in operation.blocks))
        return Block(self.arguments, kept[::-1], list(results))

    def reads(self) -> Iterator[Value]:
        yield from self.results
        for operation in self.operations:
            yield from operation.operands
            for block in operation.blocks:
                yield from block.reads()


def read_program(exported: jax.export.Exported) -> Block:
    """The main function. It has an argument for each of `in_avals`, although JAX drops those that it never reads."""
    main = _Reader(exported.mlir_module()).main()
    kept = dict(zip(exported.module_kept_var_idx, main.arguments, strict=True))
    return main._replace(
        arguments=[kept.get(at, Value((), np.dtype(aval.dtype))) for at, aval in enumerate(exported.in_avals)]
    )


class _Reader:
    def __init__(self, text: str) -> None:
        self._ir, self._stablehlo, context = jax_compat.mlir_bindings()
        self._module = self._ir.Module.parse(text, context)
        self._functions = {one.attributes["sym_name"].value: one for one in self._module.body.operations}

    def main(self) -> Block:
        return self._block(self._functions["main"].regions[0], {})

    def _block(self, region: _Mlir, values: dict[_Mlir, Value]) -> Block:
        arguments = [_value(argument) for argument in region.blocks[0].arguments]
        operations: list[Operation] = []
        results = self._inline(region, arguments, values, operations)
        return Block(arguments, operations, results).giving(results)

    def _inline(
        self, region: _Mlir, arguments: list[Value], values: dict[_Mlir, Value], operations: list[Operation]
    ) -> list[Value]:
        """Appends the region's operations, and returns its results."""
        *body, last = (view.operation for view in region.blocks[0].operations)
        values.update(zip(region.blocks[0].arguments, arguments, strict=True))
        for one in body:
            operands, attributes = [values[operand] for operand in one.operands], self._attributes(one)
            name = attributes.get("call_target_name", attributes.get("name", one.name.partition(".")[2]))
            called = attributes.get("callee", attributes.get("decomposition"))
            if called is not None and name not in KEPT_WHOLE:
                results = self._inline(self._functions[called].regions[0], operands, {}, operations)
            else:
                results = [_value(result) for result in one.results]
                blocks = [self._block(inner, values) for inner in one.regions]
                operations.append(Operation(name, operands, results, attributes, blocks))
            values.update(zip(one.results, results, strict=True))
        return [values[operand] for operand in last.operands]

    def _attributes(self, operation: _Mlir) -> dict[str, Any]:
        ir, read = self._ir, dict[str, Any]()
        for name in operation.attributes:
            attribute = operation.attributes[name]
            if isinstance(attribute, ir.DenseElementsAttr):
                read[name] = _array(attribute)
            elif isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
                read[name] = list(attribute)
            elif isinstance(attribute, ir.IntegerAttr | ir.StringAttr | ir.FlatSymbolRefAttr):
                read[name] = attribute.value
            elif name == "comparison_direction":
                read[name] = self._stablehlo.ComparisonDirectionAttr(attribute).value
            elif name.endswith("dimension_numbers"):
                kind = _DIMENSION_NUMBERS[str(attribute).removeprefix("#stablehlo.").partition("<")[0]]
                numbers = vars(self._stablehlo)[kind](attribute)
                fields = vars(type(numbers)).items()
                read |= {field: got.__get__(numbers) for field, got in fields if isinstance(got, property)}
        return read


def _value(typed: _Mlir) -> Value:
    if not (match := re.fullmatch(r"tensor<((?:(?:\d+|\?)x)*)((bf|f|i|ui)(1|8|16|32|64))>", str(typed.type))):
        return Value((), np.dtype(object))
    sizes, element, kind, bits = match.groups()
    shape = tuple(None if size == "?" else int(size) for size in sizes.split("x")[:-1])
    return Value(shape, jnp.dtype(_DTYPES.get(element) or _KINDS[kind] + bits))


def _array(attribute: _Mlir) -> Array | None:
    value = _value(attribute)
    shape = [size or 0 for size in value.shape]
    if value.dtype == object:
        return None
    if value.dtype != jnp.bfloat16:
        return np.array(attribute).astype(value.dtype).reshape(shape)
    # The bindings cannot hand over this dtype, but they print it exactly: a long array as bytes, an infinity as bits.
    text = str(attribute).removeprefix("dense<").partition(">")[0]
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), value.dtype).reshape(shape)
    entries = [
        np.uint16(int(entry, 16)).view(value.dtype) if entry.startswith("0x") else float(entry)
        for entry in re.findall(r"[^][, ]+", text)
    ]
    return np.resize(np.array(entries, value.dtype), shape)
