"""A gradient in which a term that is masked out adds nothing, even if it is NaN or infinite.

Masking a loss makes the cotangents of filler rows 0, but the backward pass multiplies them by what the forward pass
computed in those rows, and 0 * NaN is NaN. This runs JAX's own backward pass with the rule that a cotangent of 0
stays 0. A cotangent that is itself not finite still comes through, so a fault in a valid row is still found.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from flowrl.policies.jax_compat import CALLS, Atom, Equation, Trace, is_literal, is_trace, trace_of
from flowrl.trees import Tree

_BILINEAR = ("dot_general", "conv_general_dilated")


class _Source(enum.IntEnum):
    """What a value in the backward pass depends on. An operation's result has the highest of its operands'."""

    CONSTANT = 0
    FORWARD = 1
    COTANGENT = 2


def masked_gradient(function: Callable[[Tree], tuple[jax.Array, Tree]], params: Tree) -> tuple[Tree, Tree]:
    """What `jax.grad(function, has_aux=True)(params)` gives, wherever that is finite."""
    total, backward, extra = jax.vjp(function, params, has_aux=True)
    one = jnp.ones_like(total)
    gradients = _run(jax.make_jaxpr(backward)(one), [one], [_Source.COTANGENT])
    return jax.tree.unflatten(jax.tree.structure(params), gradients), extra


def _run(traced: Trace, arguments: Sequence[jax.Array], sources: Sequence[_Source]) -> list[jax.Array]:
    jaxpr = traced.jaxpr
    known = {name: (value, _Source.FORWARD) for name, value in zip(jaxpr.constvars, traced.consts, strict=True)}
    known.update(zip(jaxpr.invars, zip(arguments, sources, strict=True), strict=True))

    def read(atom: Atom) -> tuple[Tree, _Source]:
        return (atom.val, _Source.CONSTANT) if is_literal(atom) else known[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        own = [source for _, source in operands]
        results = _apply(equation, [value for value, _ in operands], own)
        source = max(own, default=_Source.CONSTANT)
        known.update((name, (result, source)) for name, result in zip(equation.outvars, results, strict=True))
    return [read(atom)[0] for atom in jaxpr.outvars]


def _apply(equation: Equation, operands: list[jax.Array], sources: list[_Source]) -> list[jax.Array]:
    name = equation.primitive.name
    if name in CALLS:
        return _run(equation.params[CALLS[name]], operands, sources)
    if name in ("checkpoint", "remat2"):
        return _run(trace_of(equation.params["jaxpr"]), operands, sources)
    cotangents = [value for value, source in zip(operands, sources, strict=True) if source == _Source.COTANGENT]
    if cotangents and name in _BILINEAR:
        # If an input that is not finite had counted, the loss itself would show it.
        operands = [
            value if source == _Source.COTANGENT else jnp.where(jnp.isfinite(value), value, jnp.zeros_like(value))
            for value, source in zip(operands, sources, strict=True)
        ]
    params = {key: _with_the_rule(value, sources) for key, value in equation.params.items()}
    result = equation.primitive.bind(*operands, **params)
    if equation.primitive.multiple_results:
        return list(result)
    if name == "mul" or (name == "div" and sources[0] == _Source.COTANGENT):
        for cotangent in cotangents if name == "mul" else operands[:1]:
            result = jnp.where(cotangent == 0, jnp.zeros_like(result), result)
    return [result]


def _with_the_rule(parameter: object, sources: Sequence[_Source]) -> object:
    """Rewrites the body of a loop, or the branches of a condition. Any other parameter stays as it is."""
    if type(parameter) is tuple:
        return tuple(_with_the_rule(part, sources) for part in parameter)
    if not is_trace(parameter) or len(parameter.in_avals) > len(sources):
        return parameter
    # A loop's carried cotangents begin as constant zeros. A condition's first operand chooses the branch.
    own = sources[len(sources) - len(parameter.in_avals) :]
    inner = [_Source.COTANGENT if source == _Source.CONSTANT else source for source in own]
    return jax.make_jaxpr(lambda *arguments: _run(parameter, arguments, inner))(*parameter.in_avals)
