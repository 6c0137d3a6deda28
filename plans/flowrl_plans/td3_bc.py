"""TD3+BC (Fujimoto and Gu, 2021)."""

import functools
from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    GaussianNoise,
    Loss,
    Network,
    QActorCritic,
    Stream,
    TD3BCActorLoss,
    TD3CriticLoss,
    TrainResult,
    option,
)
from flowrl_plans.offline import OfflineQConfig, offline_q_dataflow, require_actions
from flowrl_plans.td3 import TwinDelayedConfig


class TD3BCConfig(OfflineQConfig, TwinDelayedConfig):
    """The settings of `td3-bc`."""

    target_every_updates: int = 2
    q_weight: float = option(
        20.0, "The weight of the critic's value beside the cloning loss. 0 is plain cloning.", at_least=0
    )


@TD3BCConfig.plan_function
def td3_bc(
    config: TD3BCConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """TD3 from a dataset, with an actor that is held near the logged actions. For Box actions.

    This is TD3+BC (Fujimoto and Gu, 2021). The actor also minimizes its squared distance from the logged action.
    `q_weight`, the paper's alpha, weights the critic's value, which is divided by its mean size so that the scale of
    the rewards does not matter. The default of 20 suits logs with many poor actions. The paper has 2.5, which keeps the
    policy nearer to the logs and is the safer choice for expert data.

    Args:
        config: The settings.
        network: Your own `Network`, in place of a deterministic `QActorCritic`. It needs an `actor`, a `critic` and
            `action_values`.
        loss: Your own `Loss` for the critics, in place of `TD3CriticLoss`.
        actor_loss: Your own `Loss` for the actor, in place of `TD3BCActorLoss`.
        optimizer: An Optax optimizer, in place of Adam. The critics and the actor each keep a state of their own.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed. Also if
            the actions are not bounded Boxes.
    """
    require_actions(config, or_discrete=False)
    network = config.make_network(functools.partial(QActorCritic, deterministic=True), network, "critics")
    policy = config.make_policy(network, exploration=GaussianNoise())  # Only `flowrl eval --sample` explores.
    losses = {
        "critic": config.make_loss(TD3CriticLoss, loss, "gamma", "target_noise", "target_noise_clip"),
        "actor": config.make_loss(TD3BCActorLoss, actor_loss, "q_weight"),
    }
    every = {"actor": config.actor_every_updates}
    learner = config.make_learner(policy, losses, optimizer, every_updates=every, loss_schedules=schedules)
    return offline_q_dataflow(config, learner)
