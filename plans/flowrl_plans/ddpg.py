"""DDPG (Lillicrap et al., 2016)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import Exploration, Loss, Network, Stream, TrainResult
from flowrl_plans.td3 import TD3Config, td3


class DDPGConfig(TD3Config):
    """The settings of `ddpg`: those of `td3`, with one critic, no noise on the target's action and no delay."""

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
    """Deep deterministic policy gradient, for Box actions.

    This is DDPG (Lillicrap et al., 2016): `td3` with one critic, no noise on the target's action and no delay. Unlike
    the paper, it has no batch normalization or weight decay, and explores with independent Gaussian noise. Pass
    `exploration=OrnsteinUhlenbeckNoise()` for the paper's noise.

    Args:
        config: The settings.
        network: Your own `Network`, in place of a deterministic `QActorCritic`. It needs an `actor`, a `critic` and
            `action_values`.
        loss: Your own `Loss` for the critics, in place of `TD3CriticLoss`.
        actor_loss: Your own `Loss` for the actor, in place of `TD3ActorLoss`.
        optimizer: An Optax optimizer, in place of Adam. The critics and the actor each keep a state of their own.
        exploration: Your own `Exploration`, in place of `GaussianNoise` and its random warm-up.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
    return td3(
        config,
        network=network,
        loss=loss,
        actor_loss=actor_loss,
        optimizer=optimizer,
        exploration=exploration,
        schedules=schedules,
    )
