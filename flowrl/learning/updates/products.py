"""Computes the gradients of linear layers the way round that is faster on a CPU.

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

_ROWS_SUMMED = (((0,), (0,)), ((), ()))


def with_fast_products(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The same function, for use under `jit` or `pmap` on a CPU. Apply it after any `grad`."""

    def replaced(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        call = functools.partial(function, *arguments, **named)
        return jax_compat.call_replacing(call, jax.lax.dot_general_p, _product)

    return replaced


def _product(left: jax.Array, right: jax.Array, **options: Tree) -> jax.Array:
    product: jax.Array = jax.lax.dot_general_p.bind(left, right, **options)
    matrices = left.ndim == right.ndim == 2 and left.dtype == right.dtype == jnp.float32
    if not matrices or options["dimension_numbers"] != _ROWS_SUMMED or len(left) < MIN_ROWS:
        return product
    # JAX transposes this product afterwards, and XLA would merge the two by swapping the operands.
    kept: jax.Array = jax.lax.optimization_barrier(product) if left.shape[1] < right.shape[1] else product
    return kept
