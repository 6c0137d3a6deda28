"""CQL (Kumar et al., 2020)."""

from collections.abc import Mapping

from gymnasium.spaces import Discrete
from optax import GradientTransformation, Schedule

from flowrl import (
    ConfigError,
    CQLLoss,
    EpsilonGreedy,
    Loss,
    Network,
    QActorCritic,
    QNetwork,
    SACActorLoss,
    Stream,
    TrainResult,
    option,
)
from flowrl_plans.offline import OfflineQConfig, offline_q_dataflow, require_actions


class CQLConfig(OfflineQConfig):
    """The settings of `cql`."""

    hidden_sizes: tuple[int, ...] = (64, 64)
    conservative_weight: float = option(
        0.3, "How hard the values of actions that were not logged are pushed down.", at_least=0
    )
    critics: int = option(2, "For Box actions: the built-in network's critics. The lowest counts.", at_least=1)
    action_samples: int = option(
        4, "For Box actions: draws of each of three kinds that estimate the penalty.", at_least=1, at_most=1024
    )
    temperature: float = option(1.0, "For Box actions: the first weight of the actor's entropy bonus.", above=0)
    temperature_rate: float = option(1e-3, "How fast its logarithm adapts in each update. 0 fixes it.", at_least=0)


@CQLConfig.plan_function
def cql(
    config: CQLConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Conservative Q-learning from a dataset: on DQN for Discrete actions, and on SAC for Box actions.

    `loss` is the critics'.
    """
    require_actions(config, or_discrete=True)
    loss = config.make_loss(CQLLoss, loss, "gamma", "conservative_weight", "action_samples")
    losses: Loss | Mapping[str, Loss] = loss
    if isinstance(config.spaces.action_space, Discrete):
        config.refuse_idle(
            "critics", "action_samples", "temperature", "temperature_rate", because="actions are Discrete"
        )
        if actor_loss is not None:
            raise ConfigError("actor_loss would have no effect, because actions are Discrete, so cql has no actor")
        epsilon = EpsilonGreedy(start=0.05, end=0.05, decay_env_steps=1)  # Only `flowrl eval --sample` explores.
        policy = config.make_policy(config.make_network(QNetwork, network), exploration=epsilon)
    else:
        policy = config.make_policy(config.make_network(QActorCritic, network, "critics"))
        losses = {
            "critic": loss,
            "actor": config.make_loss(SACActorLoss, actor_loss, "temperature", "temperature_rate"),
        }
    return offline_q_dataflow(config, config.make_learner(policy, losses, optimizer, loss_schedules=schedules))
