"""MARWIL (Wang et al., 2018)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import ActorCritic, Loss, MARWILLoss, Network, OfflineConfig, Stream, TrainOneStep, TrainResult, option


class MARWILConfig(OfflineConfig):
    """The settings of `marwil`."""

    normalize_rewards: bool = True
    beta: float = option(3.0, "How strongly actions with a higher return are favoured. 0 is cloning.", at_least=0)
    max_weight: float = option(20.0, "The most that one row's weight can be.", above=0)
    value_weight: float = option(1.0, "The value loss's weight.", at_least=0)


@MARWILConfig.plan_function
def marwil(
    config: MARWILConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Cloning that favours the actions which a higher return followed. For any action space."""
    policy = config.make_policy(config.make_network(ActorCritic, network))
    loss = config.make_loss(MARWILLoss, loss, "beta", "max_weight", "value_weight")
    learner = config.make_learner(policy, loss, optimizer, loss_schedules=schedules)
    return config.make_source(learner) | TrainOneStep(learner) | config.make_evaluation(learner)
