"""Computes the matrix products of linear layers, and of their gradients, in the forms that are faster on a CPU.

The gradient of a layer's weights sums a product over the rows. XLA fills its vectors along the result's last axis,
which for a head of two logits leaves most of each vector empty, and takes up to ten times as long as the transpose.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from flowrl.policies import jax_compat
from flowrl.trees import Tree

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MIN_ROWS = 128
"""For fewer, the transposition costs as much as is gained."""

MAX_TRANSPOSED = 128
"""Up to this many units in a layer, copying an operand into the layout of XLA's faster kernel pays."""

MAX_TERMS = 4
"""A product with sums this short is written out, so that XLA fuses it with the operations around it."""


def with_fast_products(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The same function, for use under `jit` or `pmap` on a CPU. Apply it after any `grad`."""

    def replaced(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        call = functools.partial(function, *arguments, **named)
        return jax_compat.call_replacing(call, jax.lax.dot_general_p, _product)

    return replaced


def _product(left: jax.Array, right: jax.Array, **options: Tree) -> jax.Array:
    product: jax.Array = jax.lax.dot_general_p.bind(left, right, **options)
    (summed_left, summed_right), (paired, _) = options["dimension_numbers"]
    if paired or any(array.ndim != 2 or array.dtype != jnp.float32 for array in (left, right, product)):
        return product
    if summed_left == (1,) and 0 < left.shape[1] <= MAX_TERMS:
        rows = right if summed_right == (0,) else right.T
        return functools.reduce(jnp.add, (left[:, term, None] * rows[None, term] for term in range(len(rows))))
    if summed_left == summed_right == (0,):
        return _summed_over_rows(left, right, product)
    return product


def _summed_over_rows(left: jax.Array, right: jax.Array, product: jax.Array) -> jax.Array:
    """JAX transposes the product afterwards. Without the barriers, XLA would merge every transposition into it."""
    kept: Callable[[jax.Array], jax.Array] = jax.lax.optimization_barrier
    narrow = left.shape[1] < right.shape[1]
    if max(left.shape[1], right.shape[1]) <= MAX_TRANSPOSED:
        return kept(kept(left.T) @ right) if narrow else (kept(right.T) @ left).T
    return kept(product) if narrow and len(left) >= MIN_ROWS else product
