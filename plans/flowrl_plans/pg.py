"""The vanilla policy gradient: REINFORCE with a baseline (Williams, 1992)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import Exploration, Loss, Network, Stream, TrainResult
from flowrl_plans.a2c import A2CConfig, a2c


class PGConfig(A2CConfig):
    """The settings of `pg`."""

    envs_per_worker: int = 8
    fragment_length: int = 256
    learning_rate: float = 5e-3
    gae_lambda: float = 1.0
    standardize_advantages: bool = True


@PGConfig.plan_function
def pg(
    config: PGConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """The vanilla policy gradient: whole returns over long fragments, less a learned baseline."""
    return a2c(config, network=network, loss=loss, optimizer=optimizer, exploration=exploration, schedules=schedules)
