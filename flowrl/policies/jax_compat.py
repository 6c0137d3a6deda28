"""All that flowrl uses of JAX beyond its stable interface. `tests/policies/test_jax_compat.py` fails if any moves."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TypeAlias

import jax
from jax.core import ShapedArray, Tracer
from jax.experimental.compilation_cache.compilation_cache import reset_cache as reset_compile_cache
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from flowrl.trees import Tree

__all__ = ["ClosedJaxpr", "JaxprEqn", "Literal", "Tracer", "reset_compile_cache"]

Atom: TypeAlias = Var | Literal
"""An operand of a traced equation."""

CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""The primitives that only call a traced function, and the parameter that holds it."""


def new_cpu_device() -> jax.Device:
    """The device of a new CPU client, which JAX does not list."""
    return importlib.import_module("jaxlib.xla_client").make_cpu_client(asynchronous=False).devices()[0]


def shape_of(atom: Atom) -> ShapedArray:
    """The shape and dtype of an operand or a result."""
    assert isinstance(atom.aval, ShapedArray)
    return atom.aval


def read_inputs(function: Callable[..., object], *arguments: Tree) -> list[bool]:
    """Whether any operation of the function reads each leaf of the arguments."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    read = {id(operand) for equation in jaxpr.eqns for operand in equation.invars}
    return [id(leaf) in read for leaf in jaxpr.invars]


def convolves(function: Callable[..., object], *arguments: Tree) -> bool:
    """Whether the function computes a convolution."""
    return "conv_general_dilated" in str(jax.make_jaxpr(function)(*arguments))


def uses_leaked_tracer(function: Callable[..., object], *arguments: Tree) -> bool:
    """Whether the function computes with an array that was made under an earlier trace."""
    try:
        return any(isinstance(constant, Tracer) for constant in jax.make_jaxpr(function)(*arguments).consts)
    except jax.errors.UnexpectedTracerError:
        return True
