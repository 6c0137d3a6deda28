"""2-D convolutions and their gradients, with the stride folded into the channels.

Images are [rows, height, width, channels], and kernels [height, width, inputs, outputs]. A convolution of stride s
equals one of stride 1 over cells of s x s pixels, whose longer rows of channels suit a CPU's matrix products.
`strided` and `kernel_gradient` also take images of bytes, which they turn into floats a chunk at a time.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

Padding: TypeAlias = Sequence[tuple[int, int]]
"""How much is added before and after, for the height and for the width. A negative amount cuts."""

CHUNK_VALUES = 2**16
"""About how many input values are taken at a time, so that they and what is made of them stay in the cache."""


def strided(images: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Padding) -> jax.Array:
    """The convolution itself. A kernel is filled up to whole cells with zeros, so a NaN beside it spreads too."""
    taps = _taps(kernel.shape[:2], strides)
    padded = [side + low + high for side, (low, high) in zip(images.shape[1:3], padding, strict=True)]
    sides = [(side - size) // stride + 1 for side, size, stride in zip(padded, kernel.shape[:2], strides, strict=True)]
    whole = _in_cells(kernel, strides, at_start=False).swapaxes(1, 2).reshape(*taps, -1, kernel.shape[3])
    return _by_chunks(lambda chunk: _plain(_cells(chunk, strides, padding, sides, taps), whole), images)


def spread(images: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Padding) -> jax.Array:
    """The convolution of images whose pixels lie `strides` apart, which is the gradient of `strided`'s images.

    One matrix product gives what each pixel adds to the cells around it, so that no padding is multiplied.
    """
    taps = _taps(kernel.shape[:2], strides)
    phases = _in_cells(kernel, strides, at_start=True)[:, ::-1, :, ::-1].transpose(4, 0, 2, 1, 3, 5)
    whole = phases.reshape(kernel.shape[2], -1)
    # The result is that for the widest padding that matters, and is then cut to the padding that was asked for.
    rest = [
        (low - size + 1, high - tap * stride + 1)
        for (low, high), size, tap, stride in zip(padding, kernel.shape[:2], taps, strides, strict=True)
    ]

    def convolve(chunk: jax.Array) -> jax.Array:
        parts = jnp.split(chunk @ whole, math.prod(taps), axis=-1)
        shifted = (
            _pad(part, [(taps[0] - 1 - down, down), (taps[1] - 1 - across, across)])
            for part, (down, across) in zip(parts, itertools.product(*map(range, taps)), strict=True)
        )
        cells = functools.reduce(jnp.add, shifted)
        rows, height, width, _ = cells.shape
        pixels = cells.reshape(rows, height, width, strides[0], -1).swapaxes(2, 3)
        return _pad(pixels.reshape(rows, height * strides[0], width * strides[1], -1), rest)

    return _by_chunks(convolve, images)


def kernel_gradient(
    images: jax.Array, gradient: jax.Array, strides: Sequence[int], padding: Padding, size: Sequence[int]
) -> jax.Array:
    """The gradient of `strided`'s kernel, whose height and width are `size`, given that of its result.

    It is one matrix product. Shifted copies of the operand that has fewer channels are set side by side for it.
    """
    taps, (_, height, width, outputs) = _taps(size, strides), gradient.shape
    depth = math.prod(strides) * images.shape[3]
    shifts = list(itertools.product(*map(range, taps)))

    def product(chunk: jax.Array, gradient: jax.Array) -> jax.Array:
        cells = _cells(chunk, strides, padding, (height, width), taps)
        if depth <= outputs:
            copies = [cells[:, down : down + height, across : across + width] for down, across in shifts]
            return _summed_over_pixels(gradient, jnp.concatenate(copies, -1))
        copies = [
            _pad(gradient, [(down, taps[0] - 1 - down), (across, taps[1] - 1 - across)]) for down, across in shifts
        ]
        return _summed_over_pixels(cells, jnp.concatenate(copies, -1))

    total = _sum_of_chunks(product, images, gradient)
    total = total.reshape(len(total), *taps, -1).transpose((1, 2, 3, 0) if depth <= outputs else (1, 2, 0, 3))
    whole = total.reshape(*taps, *strides, -1, outputs).swapaxes(1, 2)
    return whole.reshape(taps[0] * strides[0], taps[1] * strides[1], -1, outputs)[: size[0], : size[1]]


def _taps(size: Sequence[int], strides: Sequence[int]) -> list[int]:
    """A kernel's height and width in cells."""
    return [-(-side // stride) for side, stride in zip(size, strides, strict=True)]


def _in_cells(kernel: jax.Array, strides: Sequence[int], *, at_start: bool) -> jax.Array:
    """The kernel, with zeros to fill its cells, as [cells, stride, cells, stride, inputs, outputs]."""
    lacking = [-side % stride for side, stride in zip(kernel.shape[:2], strides, strict=True)]
    whole = jnp.pad(kernel, [*((zeros, 0) if at_start else (0, zeros) for zeros in lacking), (0, 0), (0, 0)])
    down, across = _taps(kernel.shape[:2], strides)
    return whole.reshape(down, strides[0], across, strides[1], *kernel.shape[2:])


def _cells(
    images: jax.Array, strides: Sequence[int], padding: Padding, sides: Sequence[int], taps: Sequence[int]
) -> jax.Array:
    """The cells that a kernel of `taps` reads for a result of `sides`, each with its pixels' channels in a row."""
    height, width = cells = [side + tap - 1 for side, tap in zip(sides, taps, strict=True)]
    each = zip(padding, cells, strides, images.shape[1:3], strict=True)
    whole = _pad(images, [(low, count * stride - low - side) for (low, _), count, stride, side in each])
    rows = len(images)
    moved = whole.reshape(rows, height, strides[0], width, -1).swapaxes(2, 3)
    return moved.reshape(rows, height, width, -1).astype(jnp.float32)


def _pad(images: jax.Array, padding: Padding) -> jax.Array:
    edges = [(0, 0, 0), *((low, high, 0) for low, high in padding), (0, 0, 0)]
    return jax.lax.pad(images, jnp.zeros((), images.dtype), edges)


def _plain(images: jax.Array, kernel: jax.Array) -> jax.Array:
    return jax.lax.conv_general_dilated(images, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _summed_over_pixels(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.tensordot(left.reshape(-1, left.shape[3]), right.reshape(-1, right.shape[3]), (0, 0))


def _chunk_rows(images: jax.Array) -> int:
    """The most rows that fit a chunk, or a few fewer if those divide the rows, which saves compiling a last chunk."""
    most = min(len(images), max(1, CHUNK_VALUES // math.prod(images.shape[1:])))
    return next((rows for rows in range(most, most // 2, -1) if len(images) % rows == 0), most)


def _by_chunks(function: Callable[[jax.Array], jax.Array], images: jax.Array) -> jax.Array:
    rows = _chunk_rows(images)
    if rows == len(images):
        return function(images)
    result = jax.eval_shape(function, images)

    def fill(index: jax.Array, results: jax.Array) -> jax.Array:
        # The slices of a last, short chunk are moved back to fit, so it repeats some rows of the one before.
        chunk = jax.lax.dynamic_slice_in_dim(images, index * rows, rows)
        return jax.lax.dynamic_update_slice_in_dim(results, function(chunk), index * rows, 0)

    whole: jax.Array = jax.lax.fori_loop(0, -(-len(images) // rows), fill, jax.lax.empty(result.shape, result.dtype))
    return whole


def _sum_of_chunks(
    function: Callable[[jax.Array, jax.Array], jax.Array], images: jax.Array, gradient: jax.Array
) -> jax.Array:
    rows = _chunk_rows(images)
    count, rest = divmod(len(images), rows)
    result = jax.eval_shape(function, images, gradient)
    start = function(images[-rest:], gradient[-rest:]) if rest else jnp.zeros(result.shape, result.dtype)

    def add(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + function(*(jax.lax.dynamic_slice_in_dim(x, index * rows, rows) for x in (images, gradient)))

    total: jax.Array = jax.lax.fori_loop(0, count, add, start)
    return total
