"""The mode of the network's call that is being traced, which its layers look up."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax

from flowrl.errors import ConfigError


class Mode(NamedTuple):
    """How one call runs. The default is that of greedy acting.

    Attributes:
        training: Whether layers use and move the statistics of these rows. None where a loss calls the network's
            methods itself, which leaves that to the layers' own flags.
        key: For the layers' random numbers, or None for no noise.
        valid: [N], the rows that count in statistics, or None if all do.
        dropout: Whether training turns dropout on.
    """

    training: bool | None = False
    key: jax.Array | None = None
    valid: jax.Array | None = None
    dropout: bool = True


GREEDY = Mode()
_UNSET = Mode(training=None)
_CURRENT = contextvars.ContextVar("mode", default=_UNSET)


def current_mode() -> Mode:
    return _CURRENT.get()


@contextlib.contextmanager
def in_mode(mode: Mode) -> Iterator[None]:
    token = _CURRENT.set(mode)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def statistics_mask(x: jax.Array) -> jax.Array | None:
    """Which entries of a layer's input count in its statistics, in a shape that broadcasts to it. None for all."""
    if (valid := current_mode().valid) is None:
        return None
    valid = valid | ~valid.any()  # An update on nothing but filler is dropped, but it must stay finite.
    for axes in range(1, x.ndim + 1):
        if math.prod(x.shape[:axes]) == valid.size:
            return valid.reshape(*x.shape[:axes], *[1] * (x.ndim - axes))
    raise ConfigError(
        f"a batch normalization got the shape {list(x.shape)} for {valid.size} rows, so its filler cannot be told "
        "apart; keep the rows on the first axis, or call it with a mask= that you make of inputs.valid"
    )
