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
        0.3, "The weight of the penalty that lowers the values of actions which were not logged.", at_least=0
    )
    critics: int = option(
        2,
        "For Box actions, the number of critics in the built-in network. The lowest of their values is used.",
        at_least=1,
    )
    action_samples: int = option(
        4,
        "For Box actions, how many actions of each of three kinds are drawn to estimate the penalty.",
        at_least=1,
        at_most=1024,
    )
    temperature: float = option(1.0, "For Box actions, the initial weight of the actor's entropy bonus.", above=0)
    temperature_rate: float = option(
        1e-3,
        "The most that the temperature's logarithm moves in one update. 0 keeps the temperature fixed.",
        at_least=0,
    )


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

    This is CQL (Kumar et al., 2020). `CQLLoss` adds a penalty that lowers the values of all actions and raises the
    value of the logged one. For Box actions the critics' target has no entropy bonus, and the penalty is estimated from
    3 times `action_samples` actions for each row, where the paper has 10 samples of each kind.

    `conservative_weight` is fixed. Its default of 0.3 suits logs with many poor actions; the paper has 5 or more for
    Box actions. Raise it if the metric `q`, or `critic_q` for Boxes, grows far beyond the returns in the dataset.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `QNetwork` for Discrete actions, or `QActorCritic` for Boxes.
        loss: Your own `Loss` for the critics, in place of `CQLLoss`.
        actor_loss: Your own `Loss` for the actor, in place of `SACActorLoss`. Only Box actions have an actor.
        optimizer: An Optax optimizer, in place of Adam.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed. Also if
            the actions are neither Discrete nor bounded Boxes.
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
