"""MARWIL (Wang et al., 2018)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import ActorCritic, Loss, MARWILLoss, Network, OfflineConfig, Stream, TrainOneStep, TrainResult, option


class MARWILConfig(OfflineConfig):
    """The settings of `marwil`."""

    normalize_rewards: bool = True
    beta: float = option(
        3.0, "How strongly the policy favours actions that a higher return followed. 0 is plain cloning.", at_least=0
    )
    max_weight: float = option(20.0, "The largest weight with which one logged action is cloned.", above=0)
    value_weight: float = option(1.0, "The weight of the value loss beside the policy's loss.", at_least=0)


@MARWILConfig.plan_function
def marwil(
    config: MARWILConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Cloning that favours the actions which a higher return followed. For any action space.

    This is MARWIL (Wang et al., 2018). It clones each action with the weight `exp(beta * advantage)`, up to
    `max_weight`. The advantage is the discounted return to the episode's end, less a learned value, divided by its root
    mean square in the batch.

    That return also stops at a time limit, so the last rows of a truncated episode look worse than they were. If most
    episodes are truncated, prefer `iql`.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `ActorCritic`. It returns a `distribution` and a `value`.
        loss: Your own `Loss`, in place of `MARWILLoss`. Its batch has the field `return_to_go`.
        optimizer: An Optax optimizer, in place of Adam.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
    policy = config.make_policy(config.make_network(ActorCritic, network))
    loss = config.make_loss(MARWILLoss, loss, "beta", "max_weight", "value_weight")
    learner = config.make_learner(policy, loss, optimizer, loss_schedules=schedules)
    return config.make_source(learner) | TrainOneStep(learner) | config.make_evaluation(learner)
