"""IQL (Kostrikov et al., 2022)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import IQLLoss, IQLNetwork, Loss, Network, Stream, TrainResult, option
from flowrl_plans.offline import OfflineQConfig, offline_q_dataflow, require_actions


class IQLConfig(OfflineQConfig):
    """The settings of `iql`."""

    critics: int = option(2, "The built-in network's critics. The lowest counts.", at_least=1)
    expectile: float = option(
        0.7, "How far the value leans to the best logged actions. 0.5 is their mean.", at_least=0.5, at_most=0.999
    )
    beta: float = option(3.0, "How strongly actions with a higher advantage are favoured. 0 is cloning.", at_least=0)
    max_weight: float = option(100.0, "The most that one row's weight can be.", above=0)


@IQLConfig.plan_function
def iql(
    config: IQLConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Implicit Q-learning from a dataset, which values only logged actions. For Box or Discrete actions."""
    require_actions(config, or_discrete=True)
    policy = config.make_policy(config.make_network(IQLNetwork, network, "critics"))
    loss = config.make_loss(IQLLoss, loss, "gamma", "expectile", "beta", "max_weight")
    return offline_q_dataflow(config, config.make_learner(policy, loss, optimizer, loss_schedules=schedules))
