"""Whether a saved state fits a learner as it is now, and whether a learner's state fits in memory."""

from __future__ import annotations

import math
from collections.abc import Mapping

import jax
import numpy as np

from flowrl.errors import ConfigError
from flowrl.learning.updates.objective import Objective
from flowrl.limits import check_memory, say_bytes
from flowrl.policies.model import Model
from flowrl.policies.weights import Params
from flowrl.trees import Array, Tree

SURELY_FITS_BYTES = 10**7
"""For fewer weights, tracing the optimizers to find their size would only slow the start."""


def check_params(model: Model, saved: Params) -> None:
    """Raises `ConfigError`, naming the first array that differs."""
    shapes = model.shapes
    if unmatched := (shapes.keys() ^ saved.keys()) - model.plain_constants:
        path = min(unmatched)
        raise ConfigError(f"{path} is only in the {'new' if path in shapes else 'saved'} network")
    for path, wanted in sorted(shapes.items()):
        if path in saved and np.shape(saved[path]) != wanted.shape:
            raise ConfigError(f"{path} was saved with the shape {np.shape(saved[path])}, and now has {wanted.shape}")


def check_optimizers(objective: Objective, saved: Mapping[str, list[Array]]) -> None:
    """Raises `ConfigError` unless each step's optimizer keeps arrays like the saved ones."""
    for name, fresh in jax.eval_shape(objective.initial_optimizers, objective.model.shapes).items():
        if name not in saved or [leaf.shape for leaf in jax.tree.leaves(fresh)] != list(map(np.shape, saved[name])):
            raise ConfigError(
                f"the optimizer of its step {name!r} is not the saved kind; to keep only the weights, use init_from"
            )


def check_state_fits(objective: Objective, *, in_place: bool) -> None:
    """Raises `ConfigError` if this machine cannot hold the weights and the optimizers' state."""
    shapes = objective.model.shapes
    if (weights_bytes := _bytes_of(shapes)) < SURELY_FITS_BYTES:
        return
    state_bytes = weights_bytes + _bytes_of(jax.eval_shape(objective.initial_optimizers, shapes))
    # The first state passes through the host. A CPU also holds an update's result beside what it started from.
    check_memory(
        f"{say_bytes(weights_bytes)} of weights, with their optimizers' state,",
        state_bytes * (1 if in_place else 2),
        "use a smaller network (hidden_sizes, memory_size)",
    )


def _bytes_of(shapes: Tree) -> int:
    return sum(math.prod(leaf.shape) * int(leaf.dtype.itemsize) for leaf in jax.tree.leaves(shapes))
