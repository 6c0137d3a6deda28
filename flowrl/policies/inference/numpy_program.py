"""Runs a small traced JAX function in NumPy.

Calling compiled code has a fixed cost, for moving each array in and out, that is several times the arithmetic of a
small network. Such a network's few operations are faster one by one in NumPy, and need no compiling. Anything large,
or with an operation that is not listed here, is refused.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from flowrl import blas
from flowrl.policies import jax_compat
from flowrl.policies.jax_compat import Atom, Equation, Trace, shape_of
from flowrl.trees import Array, Tree

MAX_STEPS = 60
MAX_NUMBERS = 100_000
MAX_PRODUCTS = 1_000_000
"""XLA is faster past this many operations in a call, numbers that they write, or products in their matrices."""

_Operation: TypeAlias = Callable[..., Any]

_ELEMENT_WISE: dict[str, _Operation] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "or": np.bitwise_or,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}
_REDUCTIONS = {"reduce_max": np.maximum, "reduce_sum": np.add}
_PASS_ON = ("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "reshape", "slice", "stop_gradient")
"""These change nothing where the shape and dtype stay the same."""


class UnsuitableError(Exception):
    """XLA would run the function faster, or NumPy would give another result."""


class _Step(NamedTuple):
    function: _Operation
    inputs: Sequence[int]
    output: int


class NumpyProgram:
    """`function(fixed, *arguments)`, for values like the given ones. Each value has a slot in a list.

    Raises:
        UnsuitableError: Or any other error, if JAX has changed the form of its traces.
    """

    def __init__(self, function: Callable[..., Tree], fixed: Tree, *arguments: Tree) -> None:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(fixed, *arguments)
        if traced.effects:
            raise UnsuitableError
        self._structure: Any = jax.tree.structure(shapes)
        self._dtypes = [aval.dtype for aval in traced.in_avals]
        self._fixed = len(jax.tree.leaves(fixed))
        self._constants: list[Any] = [None] * len(self._dtypes)
        self._made: dict[int, tuple[Equation, int, list[int]]] = {}
        self._outputs = self._read(traced, list(range(len(self._dtypes))))
        self._binding, self._steps = self._needed_steps()
        values = self._compute(self.bind(fixed), self._fixed, arguments, self._steps)
        for _, _, slot in self._binding + self._steps:  # NumPy has rules of its own for the dtype of a result.
            equation, which, _ = self._made[slot]
            if not _alike(values[slot], equation.outvars[which].aval):
                raise UnsuitableError

    def bind(self, fixed: Tree) -> list[Array]:
        """Computes what depends on `fixed` alone, for any number of calls of `run`."""
        return self._compute(self._constants, 0, fixed, self._binding)

    def run(self, bound: list[Array], *arguments: Tree) -> Tree:
        values = self._compute(bound, self._fixed, arguments, self._steps)
        return self._structure.unflatten([values[slot] for slot in self._outputs])

    @np.errstate(all="ignore")  # As in XLA, an overflow gives infinity and no warning.
    def _compute(self, known: list[Array], first_slot: int, inputs: Tree, steps: list[_Step]) -> list[Array]:
        values = known.copy()
        read = values.__getitem__
        for slot, leaf in enumerate(jax.tree_util.tree_leaves(inputs), first_slot):
            values[slot] = np.asarray(leaf, self._dtypes[slot])
        for function, operands, output in steps:
            values[output] = function(*map(read, operands))
        return values

    def _read(self, traced: Trace, inputs: list[int]) -> list[int]:
        """Gives each value a slot, notes which equation makes it, and returns the outputs' slots."""
        jaxpr = traced.jaxpr
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        slots.update(zip(jaxpr.constvars, map(self._constant, traced.consts, jaxpr.constvars), strict=True))

        def slot_of(atom: Atom) -> int:
            return self._constant(atom.val, atom) if jax_compat.is_literal(atom) else slots[atom]

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, [slot_of(atom) for atom in equation.invars]
            if name in jax_compat.CALLS:
                called = equation.params[jax_compat.CALLS[name]]
                slots.update(zip(equation.outvars, self._read(called, operands), strict=True))
            elif _transposes(equation):
                raise UnsuitableError
            elif name in _PASS_ON and len(operands) == 1 and _alike(equation.invars[0].aval, equation.outvars[0].aval):
                slots[equation.outvars[0]] = operands[0]
            else:
                for which, variable in enumerate(equation.outvars):
                    slots[variable] = len(self._constants)
                    self._made[len(self._constants)] = equation, which, operands
                    self._constants.append(None)
        return [slot_of(atom) for atom in jaxpr.outvars]

    def _constant(self, value: object, atom: Atom) -> int:
        if not isinstance(dtype := shape_of(atom).dtype, np.dtype):  # A random key.
            raise UnsuitableError
        self._constants.append(np.asarray(value, dtype))
        return len(self._constants) - 1

    def _needed_steps(self) -> tuple[list[_Step], list[_Step]]:
        """The steps that the outputs depend on: those for `bind`, and those for each call."""
        needed = set(self._outputs)
        for slot in reversed(self._made):
            if slot in needed:
                needed.update(self._made[slot][2])
        binding, steps, numbers, products = [], [], 0, 0
        varying = set(range(self._fixed, len(self._dtypes)))
        for slot, (equation, which, operands) in self._made.items():
            if slot not in needed:
                continue
            step = _Step(_in_numpy(equation, which), operands, slot)
            if varying.isdisjoint(operands):
                binding.append(step)
                continue
            varying.add(slot)
            steps.append(step)
            numbers += (size := math.prod(shape_of(equation.outvars[which]).shape))
            if equation.primitive.name == "dot_general":
                products += size * shape_of(equation.invars[0]).shape[-1]
        if len(steps) > MAX_STEPS or numbers > MAX_NUMBERS or products > MAX_PRODUCTS:
            raise UnsuitableError
        return binding, steps


def _transposes(equation: Equation) -> bool:
    """`lax.reshape` and `lax.broadcast_in_dim` can also reorder axes, which no shape gives away."""
    order = equation.params.get("dimensions" if equation.primitive.name == "reshape" else "broadcast_dimensions")
    return order is not None and list(order) != sorted(order)


def _alike(one: Any, other: Any) -> bool:
    return bool(one.shape == other.shape and one.dtype == other.dtype)


def _in_numpy(equation: Equation, which: int) -> _Operation:
    """The function that makes one of an equation's outputs of its operands."""
    name, params, result = equation.primitive.name, equation.params, shape_of(equation.outvars[which])
    shape, dtype, operands = result.shape, result.dtype, [shape_of(atom) for atom in equation.invars]
    ranks = [operand.ndim for operand in operands]
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
        raise UnsuitableError
    match name:
        case _ if name in _ELEMENT_WISE:
            return _ELEMENT_WISE[name]
        case _ if name in _REDUCTIONS:
            return lambda x: _REDUCTIONS[name].reduce(x, params["axes"], dtype)
        case "dot_general" if ranks == [2, 2] and params["dimension_numbers"] == (((1,), (0,)), ((), ())):
            return blas.dot
        case "select_n" if operands[0].dtype == bool and len(ranks) == 3:
            return lambda chosen, no, yes: np.where(chosen, yes, no)
        case "integer_pow" if params["y"] == 2:
            return np.square
        case "argmax":
            return lambda x: x.argmax(params["axes"][0]).astype(dtype)
        case "convert_element_type" if dtype.kind in "bf" or operands[0].dtype.kind != "f":
            return lambda x: x.astype(dtype)
        case "reshape" | "squeeze":
            return lambda x: x.reshape(shape)
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], operands[0].shape, strict=True))
            lined_up = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
            if lined_up == shape:
                return lambda x: x.reshape(shape)
            return lambda x: np.full(shape, x.reshape(lined_up))
        case "iota":
            return lambda: np.indices(shape, dtype)[params["dimension"]]
        case "concatenate":
            return lambda *parts: np.concatenate(parts, params["dimension"])
        case "slice":
            strides = params["strides"] or [1] * len(shape)
            return operator.itemgetter(tuple(map(slice, params["start_indices"], params["limit_indices"], strides)))
        case "split":
            start = int(sum(params["sizes"][:which]))
            return operator.itemgetter((*[slice(None)] * params["axis"], slice(start, start + shape[params["axis"]])))
    raise UnsuitableError
