"""The defaults that the off-policy actor-critics share."""

from collections.abc import Callable
from typing import Any

from flowrl import ReplayConfig


class ContinuousConfig(ReplayConfig):
    """Defaults for few envs, uniform replay, one update for each env step, and a target network that follows slowly."""

    env: str | Callable[..., Any] = "Pendulum-v1"
    envs_per_worker: int = 4
    fragment_length: int = 8
    hidden_sizes: tuple[int, ...] = (256, 256)
    learning_rate: float = 1e-3
    max_gradient_norm: float | None = None
    capacity: int = 1_000_000
    batch_size: int = 128
    updates_per_sample: int = 32
    rows_per_env_step: float = 128.0
    n_step: int = 1
    priority_alpha: float = 0.0
    target_every_updates: int = 1
    target_tau: float = 0.005
    eval_every_updates: int = 1000
