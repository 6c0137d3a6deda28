"""SAC (Haarnoja et al., 2018)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    Exploration,
    Loss,
    Network,
    QActorCritic,
    RandomAtFirst,
    SACActorLoss,
    SACCriticLoss,
    SequenceConfig,
    Stream,
    TrainResult,
    option,
)
from flowrl_plans.continuous import ContinuousConfig
from flowrl_plans.dqn import dqn_dataflow


class SACConfig(ContinuousConfig, SequenceConfig):
    """The settings of `sac`."""

    critics: int = option(2, "The built-in network's critics. The lowest counts.", at_least=1)
    temperature: float = option(1.0, "The entropy bonus's first weight.", above=0)
    temperature_rate: float = option(1e-3, "How fast its logarithm adapts in each update. 0 fixes it.", at_least=0)
    target_entropy: float | None = option(
        None, "What it adapts to. By default minus the action's length, or half a uniform choice's entropy."
    )

    def check(self) -> None:
        super().check()
        if not self.temperature_rate:
            self.refuse_idle("target_entropy", because="temperature_rate is 0")


@SACConfig.plan_function
def sac(
    config: SACConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Soft actor-critic with a learned temperature, for Box or Discrete actions.

    `loss` is the critics'.
    """
    network = config.make_network(QActorCritic, network, "critics")
    exploration = SACConfig.make_exploration(config, RandomAtFirst(env_steps=config.warmup_rows), exploration)
    policy = config.make_policy(network, exploration=exploration)
    loss = loss or SACCriticLoss(gamma=config.gamma, temperature=config.temperature)
    actor_loss = config.make_loss(SACActorLoss, actor_loss, "temperature", "temperature_rate", "target_entropy")
    learner = config.make_learner(policy, {"critic": loss, "actor": actor_loss}, optimizer, loss_schedules=schedules)
    return dqn_dataflow(config, learner).insert_after("NStepReturns", config.make_sequences())
