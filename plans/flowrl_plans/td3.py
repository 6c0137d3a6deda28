"""TD3 (Fujimoto et al., 2018)."""

import functools
from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    Config,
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


class TwinDelayedConfig(Config):
    """A plan with TD3's critics, smoothed targets and delayed actor."""

    critics: int = option(
        2, "The number of critics in the built-in network. Targets use the lowest of their values.", at_least=1
    )
    target_noise: float = option(
        0.2,
        "The standard deviation of the noise on the target's action, as a share of half the action's range.",
        at_least=0,
    )
    target_noise_clip: float = option(
        0.5, "The largest size of the noise on the target's action, as a share of half the action's range.", above=0
    )
    actor_every_updates: int = option(
        2, "The number of updates of the critics for each update of the actor.", at_least=1
    )

    def check(self) -> None:
        super().check()
        if not self.target_noise:
            self.refuse_idle("target_noise_clip", because="target_noise is 0")


class TD3Config(ContinuousConfig, TwinDelayedConfig):
    """The settings of `td3`."""

    target_every_updates: int = 2
    action_noise: float = option(
        0.1,
        "The standard deviation of exploration noise, as a share of half the action's range.",
        at_least=0,
        at_most=0.99,
    )


def make_td3_learner(
    config: TD3Config,
    network: Network | None,
    loss: Loss | None,
    actor_loss: Loss | None,
    optimizer: GradientTransformation | None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Learner | PolicyStore:
    """Returns the learner, whose policy acts at random during the warm-up, and with Gaussian noise after it."""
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

    This is TD3 (Fujimoto et al., 2018). A target value is the lower of two critics' values, at the target actor's
    action plus clipped noise. The actor and the target networks move on every second update. Actions are uniformly
    random for the first `warmup_rows` env steps, and all noise is measured as a share of half the action's range.

    Unlike the paper, several envs step together, and `updates_per_sample` updates follow in one call.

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
    return dqn_dataflow(config, make_td3_learner(config, network, loss, actor_loss, optimizer, exploration, schedules))
