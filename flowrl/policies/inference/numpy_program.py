"""Runs a small traced JAX function in NumPy.

Calling compiled code has a fixed cost, for moving each array in and out, that is several times the arithmetic of a
small network. Such a network's few operations are faster one by one in NumPy, and need no compiling. Anything large,
or with an operation that is not listed here, is left to XLA. So is anything that fails here for any reason: JAX does
not promise to keep the form of its traces, and an error in the function itself is raised again there.
"""

from __future__ import annotations

import logging
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from flowrl.policies import backend

logger = logging.getLogger("flowrl")

MAX_STEPS = 60
MAX_NUMBERS = 100_000
MAX_PRODUCTS = 1_000_000
"""XLA is faster past this many operations in a call, numbers that they write, or products in their matrices."""

_ELEMENT_WISE: dict[str, Callable[..., Any]] = {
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
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}
_REDUCTIONS = {"reduce_max": np.maximum, "reduce_sum": np.add}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_PASS_ON = ("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "reshape", "slice", "stop_gradient")
"""These change nothing where the shape and dtype stay the same."""


class _Step(NamedTuple):
    function: Callable[..., Any]
    inputs: Sequence[int]
    output: int


class NumpyProgram:
    """`function(fixed, *arguments)` for arguments of one shape. What depends on `fixed` alone is computed by `bind`."""

    @classmethod
    def of(cls, function: Callable[..., Any], fixed: Any, *arguments: Any) -> NumpyProgram | None:
        """The program for arguments like these, with `fixed` bound, or None if XLA should run the function."""
        try:
            return cls(function, fixed, arguments)
        except Exception as error:
            logger.debug("XLA runs the policy, because NumPy cannot: %r", error)
            return None

    def __init__(self, function: Callable[..., Any], fixed: Any, arguments: Any) -> None:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(fixed, *arguments)
        if traced.effects:
            raise _UnsuitableError
        self._structure: Any = jax.tree.structure(shapes)
        self._dtypes = [aval.dtype for aval in traced.in_avals]
        self._fixed_structure: Any = jax.tree.structure(fixed)
        self._fixed = len(jax.tree.leaves(fixed))
        self._values: list[Any] = [None] * len(self._dtypes)
        self._made: dict[int, tuple[Any, int, list[int]]] = {}
        self._outputs = self._read(traced, list(range(len(self._dtypes))))
        self._binding, self._steps = self._needed_steps()
        self._function, self._bound = function, fixed
        self._compiled: Callable[..., Any] | None = None
        self._run(0, jax.tree.leaves(fixed), self._binding)
        self._call_in_numpy(arguments)
        for _, _, slot in self._binding + self._steps:  # NumPy has rules of its own for the dtype of a result.
            equation, which, _ = self._made[slot]
            wanted, value = equation.outvars[which].aval, self._values[slot]
            if (value.shape, value.dtype) != (wanted.shape, wanted.dtype):
                raise _UnsuitableError

    def bind(self, fixed: Any) -> bool:
        """Takes other values for `fixed`. It returns False, and does nothing, if they have another structure."""
        leaves, structure = jax.tree_util.tree_flatten(fixed)
        if self._fixed_structure != structure:
            return False
        self._bound = fixed
        if self._compiled is not None:
            self._bound = backend.to_cpu(fixed)
            return True
        try:
            self._run(0, leaves, self._binding)
        except Exception as error:
            self._leave_to_xla(error)
        return True

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is None:
            try:
                return self._call_in_numpy(arguments)
            except Exception as error:
                self._leave_to_xla(error)
        assert self._compiled is not None
        return jax.device_get(self._compiled(self._bound, *arguments))

    def _call_in_numpy(self, arguments: Any) -> Any:
        self._run(self._fixed, jax.tree_util.tree_leaves(arguments), self._steps)
        return self._structure.unflatten([self._values[slot] for slot in self._outputs])

    def _leave_to_xla(self, error: Exception) -> None:
        logger.debug("XLA runs the policy from now on, because NumPy failed: %r", error)
        self._compiled, self._bound = jax.jit(self._function), backend.to_cpu(self._bound)

    @np.errstate(all="ignore")  # As in XLA, an overflow gives infinity and no warning.
    def _run(self, first: int, leaves: list[Any], steps: list[_Step]) -> None:
        values, read = self._values, self._values.__getitem__
        for slot, leaf in enumerate(leaves, first):
            values[slot] = np.asarray(leaf, self._dtypes[slot])
        for function, inputs, output in steps:
            values[output] = function(*map(read, inputs))

    def _read(self, traced: Any, inputs: list[int]) -> list[int]:
        """Gives each value a slot, notes which equation makes it, and returns the outputs' slots."""
        jaxpr = traced.jaxpr
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        slots.update(zip(jaxpr.constvars, map(self._constant, traced.consts, jaxpr.constvars), strict=True))

        from jax.extend.core import Literal  # Here, so that a JAX without it also falls back.

        def slot_of(atom: Any) -> int:
            return self._constant(atom.val, atom) if isinstance(atom, Literal) else slots[atom]

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, [slot_of(atom) for atom in equation.invars]
            if name in _CALLS:
                slots.update(zip(equation.outvars, self._read(equation.params[_CALLS[name]], operands), strict=True))
            elif _transposes(name, equation.params):
                raise _UnsuitableError
            elif name in _PASS_ON and len(operands) == 1 and _alike(equation.invars[0], equation.outvars[0]):
                slots[equation.outvars[0]] = operands[0]
            else:
                for which, variable in enumerate(equation.outvars):
                    slots[variable] = len(self._values)
                    self._made[len(self._values)] = equation, which, operands
                    self._values.append(None)
        return [slot_of(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any, atom: Any) -> int:
        if not isinstance(atom.aval.dtype, np.dtype):  # A random key.
            raise _UnsuitableError
        self._values.append(np.asarray(value, atom.aval.dtype))
        return len(self._values) - 1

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
            numbers += (size := math.prod(equation.outvars[which].aval.shape))
            if equation.primitive.name == "dot_general":
                products += size * equation.invars[0].aval.shape[-1]
        if len(steps) > MAX_STEPS or numbers > MAX_NUMBERS or products > MAX_PRODUCTS:
            raise _UnsuitableError
        return binding, steps


class _UnsuitableError(Exception):
    pass


def _transposes(name: str, params: Any) -> bool:
    """`lax.reshape` and `lax.broadcast_in_dim` can also reorder axes, which no shape gives away."""
    order = params.get("dimensions") if name == "reshape" else params.get("broadcast_dimensions")
    return order is not None and list(order) != sorted(order)


def _alike(one: Any, other: Any) -> bool:
    return bool(one.aval.shape == other.aval.shape and one.aval.dtype == other.aval.dtype)


def _in_numpy(equation: Any, which: int) -> Callable[..., Any]:
    """The function that makes one of an equation's outputs of its operands."""
    name, params, result = equation.primitive.name, equation.params, equation.outvars[which].aval
    shape, dtype, ranks = result.shape, result.dtype, [atom.aval.ndim for atom in equation.invars]
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
        raise _UnsuitableError
    match name:
        case _ if name in _ELEMENT_WISE:
            return _ELEMENT_WISE[name]
        case _ if name in _REDUCTIONS:
            return lambda x: _REDUCTIONS[name].reduce(x, params["axes"], dtype)
        case "dot_general" if ranks == [2, 2] and params["dimension_numbers"] == (((1,), (0,)), ((), ())):
            return np.dot
        case "select_n" if equation.invars[0].aval.dtype == bool and len(ranks) == 3:
            return lambda chosen, no, yes: np.where(chosen, yes, no)
        case "integer_pow" if params["y"] == 2:
            return np.square
        case "argmax":
            return lambda x: x.argmax(params["axes"][0]).astype(dtype)
        case "convert_element_type" if dtype.kind in "bf" or equation.invars[0].aval.dtype.kind != "f":
            return lambda x: x.astype(dtype)
        case "reshape" | "squeeze":
            return lambda x: x.reshape(shape)
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], equation.invars[0].aval.shape, strict=True))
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
    raise _UnsuitableError
