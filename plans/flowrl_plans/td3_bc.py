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


class TD3BCConfig(OfflineQConfig):
    """The settings of `td3-bc`."""

    target_every_updates: int = 2
    q_weight: float = option(
        20.0, "The weight of the critic's value against that of cloning. 0 is cloning.", at_least=0
    )
    critics: int = option(2, "The built-in network's critics. Targets take the lowest.", at_least=1)
    target_noise: float = option(0.2, "Noise on the target's action, as a share of half the range.", at_least=0)
    target_noise_clip: float = option(0.5, "Where that noise is cut off.", above=0)
    actor_every_updates: int = option(2, "Updates of the critics for each one of the actor.", at_least=1)

    def check(self) -> None:
        super().check()
        if not self.target_noise:
            self.refuse_idle("target_noise_clip", because="target_noise is 0")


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

    `loss` is the critics'.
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
