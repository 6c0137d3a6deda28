"""All that flowrl uses of JAX beyond its stable interface. `tests/policies/test_jax_compat.py` fails if any moves."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, TypeVar

import jax
from jax.core import Tracer
from jax.experimental.compilation_cache.compilation_cache import reset_cache as reset_compile_cache

from flowrl.trees import Tree

if TYPE_CHECKING:
    from jax.core import ShapedArray
    from jax.extend import core

__all__ = ["Tracer", "reset_compile_cache"]

Result = TypeVar("Result")

Trace: TypeAlias = "core.ClosedJaxpr"
Equation: TypeAlias = "core.JaxprEqn"
Literal: TypeAlias = "core.Literal"
Atom: TypeAlias = "core.Var | core.Literal"
"""An operand of a traced equation."""

Makers: TypeAlias = "Mapping[int, core.JaxprEqn]"
"""The equation that made each operand of one traced function, by the operand's `id`."""

CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""The primitives that only call a traced function, and the parameter that holds it."""


def new_cpu_device() -> jax.Device:
    """The device of a new CPU client, which JAX does not list."""
    return importlib.import_module("jaxlib.xla_client").make_cpu_client(asynchronous=False).devices()[0]


def is_literal(atom: Atom) -> TypeGuard[Literal]:
    """A trace's classes are imported only when one is read, so that acting can fall back to XLA if they move."""
    from jax.extend.core import Literal

    return isinstance(atom, Literal)


def is_trace(value: object) -> TypeGuard[Trace]:
    from jax.extend.core import ClosedJaxpr

    return isinstance(value, ClosedJaxpr)


def trace_of(jaxpr: core.Jaxpr) -> Trace:
    """The trace of a function that has no constants."""
    from jax.extend.core import ClosedJaxpr

    return ClosedJaxpr(jaxpr, ())


def shape_of(atom: Atom) -> ShapedArray:
    """The shape and dtype of an operand or a result."""
    assert isinstance(atom.aval, jax.core.ShapedArray)
    return atom.aval


def read_inputs(function: Callable[..., object], *arguments: Tree) -> list[bool]:
    """Whether any operation of the function reads each leaf of the arguments."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    read = {id(operand) for equation in jaxpr.eqns for operand in equation.invars}
    return [id(leaf) in read for leaf in jaxpr.invars]


def convolves(function: Callable[..., object], *arguments: Tree) -> bool:
    """Whether the function computes a convolution."""
    return "conv_general_dilated" in str(jax.make_jaxpr(function)(*arguments))


def count_draws(function: Callable[..., object], *arguments: Tree) -> int:
    """How many times the function draws random numbers."""

    def count(jaxpr: Tree) -> int:
        own = sum(equation.primitive.name in ("random_bits", "random_gamma") for equation in jaxpr.eqns)
        return own + sum(map(count, jax.extend.core.subjaxprs(jaxpr)))

    return count(jax.make_jaxpr(function)(*arguments).jaxpr)


def current_trace() -> object:
    """Equal between two calls only if no transformation, such as `jax.grad`, was entered in between."""
    return jax.extend.core.get_opaque_trace_state(convention="nnx")


def uses_leaked_tracer(function: Callable[..., object], *arguments: Tree) -> bool:
    """Whether the function computes with an array that was made under an earlier trace."""
    try:
        return any(isinstance(constant, Tracer) for constant in jax.make_jaxpr(function)(*arguments).consts)
    except jax.errors.UnexpectedTracerError:
        return True


def call_replacing(
    function: Callable[[], Result],
    primitive: core.Primitive,
    replacement: Callable[..., jax.Array],
    more_params: Callable[[Equation, Makers], Mapping[str, object]] = lambda equation, makers: {},
) -> Result:
    """Traces a function and runs the trace, with `replacement(*operands, **params)` for each use of a primitive.

    `more_params` can add to `params` what it finds out about the operands from the equations that made them.
    """
    from jax.extend import core

    def replaced_equation(equation: Equation, makers: Makers) -> object:
        if equation.primitive.name == "shard_map":  # Its values have types of their own, which a replacement may mix.
            return equation
        if equation.primitive is not primitive:
            return equation.replace(params={name: replaced(value) for name, value in equation.params.items()})
        call = jax.jit(functools.partial(replacement, **equation.params, **more_params(equation, makers)))
        (traced,) = jax.make_jaxpr(call)(*(operand.aval for operand in equation.invars)).jaxpr.eqns
        return equation.replace(primitive=traced.primitive, params=traced.params)

    def replaced(part: Tree) -> Tree:
        if type(part) is tuple:
            return tuple(map(replaced, part))
        if isinstance(part, core.Jaxpr):
            makers = {id(result): equation for equation in part.eqns for result in equation.outvars}
            return part.replace(eqns=[replaced_equation(equation, makers) for equation in part.eqns])
        return part.replace(jaxpr=replaced(part.jaxpr)) if is_trace(part) else part

    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    result: Result = jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(replaced(traced))())
    return result


def mlir_bindings() -> tuple[ModuleType, ModuleType, object]:
    """What reads an exported program: MLIR's Python bindings, their StableHLO dialect, and a new context."""
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import stablehlo
    from jax.interpreters.mlir import make_ir_context

    return ir, stablehlo, make_ir_context()


def bind_cpu_collectives(host: str) -> None:
    """Makes collectives between CPU processes listen on this address only, on a thread that it starts.

    Call it after `jax.distributed.initialize`, and before JAX is used.
    """
    from jax._src import distributed, xla_bridge

    gloo = importlib.import_module("jaxlib._jax").make_gloo_tcp_collectives(distributed.global_state.client, host)
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(gloo), priority=0, fail_quietly=False)
