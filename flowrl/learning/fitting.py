"""Whether a saved learner's state fits a learner as it is now."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from flowrl.errors import ConfigError
from flowrl.learning.updates.objective import Objective
from flowrl.policies.model import Model


def check_params(model: Model, saved: Mapping[str, Any]) -> None:
    """Raises `ConfigError`, naming the first array that differs."""
    shapes = model.shapes
    if unmatched := (shapes.keys() ^ saved.keys()) - model.plain_constants:
        path = min(unmatched)
        raise ConfigError(f"{path} is only in the {'new' if path in shapes else 'saved'} network")
    for path, wanted in sorted(shapes.items()):
        if path in saved and np.shape(saved[path]) != wanted.shape:
            raise ConfigError(f"{path} was saved with the shape {np.shape(saved[path])}, and now has {wanted.shape}")


def check_optimizers(objective: Objective, saved: Mapping[str, list[Any]]) -> None:
    """Raises `ConfigError` unless each step's optimizer keeps arrays like the saved ones."""
    for name, fresh in jax.eval_shape(objective.initial_optimizers, objective.model.shapes).items():
        if name not in saved or [leaf.shape for leaf in jax.tree.leaves(fresh)] != list(map(np.shape, saved[name])):
            raise ConfigError(
                f"the optimizer of its step {name!r} is not the saved kind; to keep only the weights, use init_from"
            )
