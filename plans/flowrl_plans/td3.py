"""TD3 (Fujimoto et al., 2018)."""

import functools
from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    Exploration,
    GaussianNoise,
    Learner,
    Loss,
    Network,
    PolicyStore,
    QActorCritic,
    Stream,
    TD3ActorLoss,
    TD3CriticLoss,
    TrainResult,
    option,
)
from flowrl_plans.continuous import ContinuousConfig
from flowrl_plans.dqn import dqn_dataflow


class TD3Config(ContinuousConfig):
    """The settings of `td3`."""

    target_every_updates: int = 2
    critics: int = option(2, "The built-in network's critics. Targets take the lowest.", at_least=1)
    action_noise: float = option(0.1, "Exploration noise, as a share of half the range.", at_least=0, at_most=0.99)
    target_noise: float = option(0.2, "Noise on the target's action, in the same unit.", at_least=0)
    target_noise_clip: float = option(0.5, "Where that noise is cut off.", above=0)
    actor_every_updates: int = option(2, "Updates of the critics for each one of the actor.", at_least=1)

    def check(self) -> None:
        super().check()
        if not self.target_noise:
            self.refuse_idle("target_noise_clip", because="target_noise is 0")


def make_td3_learner(
    config: TD3Config,
    network: Network | None,
    loss: Loss | None,
    actor_loss: Loss | None,
    optimizer: GradientTransformation | None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Learner | PolicyStore:
    """The learner, with a policy that acts at random during the warm-up, and with noise after it."""
    network = config.make_network(functools.partial(QActorCritic, deterministic=True), network, "critics")
    noise = GaussianNoise(std=config.action_noise, random_env_steps=config.warmup_rows)
    exploration = TD3Config.make_exploration(config, noise, exploration, "action_noise")
    policy = config.make_policy(network, exploration=exploration)
    critic_loss = config.make_loss(TD3CriticLoss, loss, "gamma", "target_noise", "target_noise_clip")
    losses = {"critic": critic_loss, "actor": config.make_loss(TD3ActorLoss, actor_loss)}
    every_updates = {"actor": config.actor_every_updates}
    return config.make_learner(policy, losses, optimizer, every_updates=every_updates, loss_schedules=schedules)


@TD3Config.plan_function
def td3(
    config: TD3Config,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Twin delayed DDPG: two critics, smoothed targets and a delayed actor, for Box actions.

    `loss` is the critics'.
    """
    return dqn_dataflow(config, make_td3_learner(config, network, loss, actor_loss, optimizer, exploration, schedules))
