"""DDPG (Lillicrap et al., 2016)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import Exploration, Loss, Network, Stream, TrainResult
from flowrl_plans.td3 import TD3Config, td3


class DDPGConfig(TD3Config):
    """The settings of `ddpg`: those of `td3`, with its three remedies turned off."""

    critics: int = 1
    target_noise: float = 0.0
    actor_every_updates: int = 1
    target_every_updates: int = 1


@DDPGConfig.plan_function
def ddpg(
    config: DDPGConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Deep deterministic policy gradient, for Box actions."""
    return td3(
        config,
        network=network,
        loss=loss,
        actor_loss=actor_loss,
        optimizer=optimizer,
        exploration=exploration,
        schedules=schedules,
    )
