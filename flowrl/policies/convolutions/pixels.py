"""Finds the convolutions whose images are scaled bytes, as the first layer's are on Atari.

As floats, a batch of such images is the largest array of an update, and writing it to fresh memory takes about as
long as convolving it.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from flowrl.policies.jax_compat import Atom, Makers, is_literal, shape_of

_MOVES = ("copy", "reshape", "slice", "squeeze", "stop_gradient", "transpose")
"""The primitives whose result holds only values of their operand."""


def scale_of_bytes(images: Atom, makers: Makers) -> float | None:
    """The factor, if the trace made these float32 images of uint8 values by one multiplication at most."""
    scale = None
    while (
        (equation := makers.get(id(images))) is not None and equation.invars and shape_of(images).dtype == jnp.float32
    ):
        name, (images, *others) = equation.primitive.name, equation.invars
        if name == "convert_element_type" and shape_of(images).dtype == jnp.uint8:
            return scale or 1.0
        if name == "mul" and scale is None and (factor := _plain_factor(others[0])):
            scale = factor
        elif name not in _MOVES:
            break
    return None


def _plain_factor(atom: Atom) -> float | None:
    """A positive constant of ordinary size. With `jax_use_simplified_jaxpr_constants`, arrays are literals too."""
    return float(atom.val) if is_literal(atom) and not shape_of(atom).shape and 1e-6 < atom.val < 1e6 else None


def as_bytes(images: jax.Array, scale: float | None) -> tuple[jax.Array, float]:
    """The bytes and their factor, or without a `scale`, the images as they are and 1.

    XLA fuses this with the code that made the floats, which are then never stored.
    """
    if scale is None:
        return images, 1.0
    return (images * (1 / scale) + 0.5).astype(jnp.uint8), scale
