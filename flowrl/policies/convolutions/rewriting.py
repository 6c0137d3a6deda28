"""Replaces the convolutions in a traced function by equal ones that are faster on a CPU.

XLA is slow there at strides, at a kernel's gradient, and at any convolution in a loop whose axes are not in the usual
order, as those of gradients are not. The replacement comes after differentiation, so it serves any network and loss,
and changes neither weights nor exports. A GPU keeps XLA's own convolutions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from flowrl.policies import jax_compat
from flowrl.policies.convolutions import folded
from flowrl.policies.convolutions.pixels import as_bytes, scale_of_bytes
from flowrl.policies.jax_compat import Equation, Makers
from flowrl.trees import Tree

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MAX_SPREAD_TAPS = 16
"""`folded.spread` makes a copy for each place in the kernel. Without a stride, more cost more than they save."""

_ROWS_SUMMED = jax.lax.ConvDimensionNumbers((3, 0, 1, 2), (3, 0, 1, 2), (2, 3, 0, 1))
"""The axes in the gradient of a 2-D kernel, which sums over the rows as another convolution does over channels."""


def with_fast_convolutions(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The same function, for use under `jit` or `pmap`."""

    def replaced(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        call = functools.partial(function, *arguments, **named)
        return jax_compat.call_replacing(call, jax.lax.conv_general_dilated_p, _by_platform, _find_scale)

    return replaced


def _find_scale(equation: Equation, makers: Makers) -> dict[str, float | None]:
    return {"scale": scale_of_bytes(equation.invars[0], makers)}


def _by_platform(left: jax.Array, right: jax.Array, scale: float | None, **options: Tree) -> jax.Array:
    plain = functools.partial(jax.lax.conv_general_dilated_p.bind, **options)
    result: jax.Array = jax.lax.platform_dependent(
        left, right, cpu=functools.partial(_on_cpu, scale=scale, **options), default=plain
    )
    return result


def _on_cpu(left: jax.Array, right: jax.Array, scale: float | None, **options: Tree) -> jax.Array:
    """`scale` is given if `left` is known to be bytes times that factor."""
    axes: jax.lax.ConvDimensionNumbers = options["dimension_numbers"]
    strides, padding = options["window_strides"], options["padding"]
    left_apart, right_apart = options["lhs_dilation"], options["rhs_dilation"]
    result = jax.eval_shape(functools.partial(jax.lax.conv_general_dilated_p.bind, **options), left, right)
    foldable = (
        left.ndim == 4
        and options["feature_group_count"] == options["batch_group_count"] == 1
        and left.dtype == right.dtype == result.dtype == jnp.float32
        and 0 not in (left.size, right.size, result.size)
    )
    if foldable and axes == _ROWS_SUMMED and _ones(strides, left_apart):
        images, factor = as_bytes(left, scale)
        return factor * folded.kernel_gradient(images, right, right_apart, padding, result.shape[:2])

    (rows, channels, *sides), (outputs, inputs, *window) = axes.lhs_spec, axes.rhs_spec
    images, kernel = left.transpose(rows, *sides, channels), right.transpose(*window, inputs, outputs)
    if foldable and _ones(left_apart, right_apart) and not _ones(strides):
        images, factor = as_bytes(images, scale)
        convolved = folded.strided(images, factor * kernel, strides, padding)
    elif foldable and _ones(strides, right_apart) and _worth_spreading(kernel.shape[:2], left_apart, padding):
        convolved = folded.spread(images, kernel, left_apart, padding)
    else:
        last = left.ndim - 1
        image_axes = (0, last, *range(1, last))
        usual = jax.lax.ConvDimensionNumbers(image_axes, (last, last - 1, *range(last - 1)), image_axes)
        convolved = jax.lax.conv_general_dilated_p.bind(images, kernel, **{**options, "dimension_numbers": usual})
    rows, channels, *sides = axes.out_spec
    return convolved.transpose(np.argsort([rows, *sides, channels]).tolist())


def _worth_spreading(window: Sequence[int], apart: Sequence[int], padding: folded.Padding) -> bool:
    """XLA multiplies the zeros between pixels, and those around a result that is larger than its images."""
    if not _ones(apart):
        return True
    grows = all(low + high >= size for size, (low, high) in zip(window, padding, strict=True))
    return grows and math.prod(window) <= MAX_SPREAD_TAPS


def _ones(*factors: Sequence[int]) -> bool:
    return all(factor == 1 for each in factors for factor in each)
