"""Says once if a learner's losses leave dropout off, or statistics unmoved.

That shows only while a loss is traced, perhaps on a worker, so it reaches the learner among the metrics.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from flowrl.policies.model import Model

logger = logging.getLogger("flowrl")

NOTICES = {
    "idle/dropout": (
        "dropout is off, because no loss runs the network with training=True. On-policy losses must not, "
        "since their probabilities have to match those that the workers acted with"
    ),
    "idle/statistics": (
        "no loss moves the network's running statistics, so they keep their first values; "
        "run it through unroll or action_values, with training=True"
    ),
}
"""By the name of the metric that is 1 in a step that leaves those layers idle."""


def idle_metrics(model: Model, *, has_trained: bool, moves_statistics: bool) -> dict[str, jax.Array]:
    """One step's metrics, for the kinds of layer that the network has."""
    metrics = {}
    if model.randomness.dropout:
        metrics["idle/dropout"] = jnp.float32(not has_trained)
    if model.statistics:
        metrics["idle/statistics"] = jnp.float32(not moves_statistics)
    return metrics


def say_idle_layers(learner: str, means: Mapping[tuple[str, str], float], said: set[str]) -> None:
    """Warns of the layers that are idle in every step, unless that is in `said`. `means` are by step and metric."""
    for name in sorted(NOTICES.keys() - said):
        if min((mean for (_, metric), mean in means.items() if metric == name), default=0):
            said.add(name)
            logger.warning("%s: %s", learner, NOTICES[name])
