"""IQL (Kostrikov et al., 2022)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import IQLLoss, IQLNetwork, Loss, Network, Stream, TrainResult, option
from flowrl_plans.offline import OfflineQConfig, offline_q_dataflow, require_actions


class IQLConfig(OfflineQConfig):
    """The settings of `iql`."""

    critics: int = option(
        2, "The number of critics in the built-in network. The lowest of their values is used.", at_least=1
    )
    expectile: float = option(
        0.7,
        "How far a state's value leans to the best logged actions. 0.5 gives their mean value.",
        at_least=0.5,
        at_most=0.999,
    )
    beta: float = option(
        3.0, "How strongly the policy favours actions with a higher advantage. 0 is plain cloning.", at_least=0
    )
    max_weight: float = option(100.0, "The largest weight with which one logged action is cloned.", above=0)


@IQLConfig.plan_function
def iql(
    config: IQLConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Implicit Q-learning from a dataset, which values only logged actions. For Box or Discrete actions.

    This is IQL (Kostrikov et al., 2022). A value network learns an `expectile` of the logged actions' values, the
    critics bootstrap from that value, and the policy clones each action with the weight `exp(beta * advantage)`, up to
    `max_weight`. The advantage is in the units of the rewards, so scale `beta` against them: if the metric
    `advantage_weight` stays near 1, the plan is only cloning.

    Unlike the paper, the three losses share one optimizer step, and the policy for Boxes is a squashed Gaussian.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `IQLNetwork`. It needs a `distribution`, a `value` and `action_values`.
        loss: Your own `Loss`, in place of `IQLLoss`.
        optimizer: An Optax optimizer, in place of Adam.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed. Also if
            the actions are neither Discrete nor bounded Boxes.
    """
    require_actions(config, or_discrete=True)
    policy = config.make_policy(config.make_network(IQLNetwork, network, "critics"))
    loss = config.make_loss(IQLLoss, loss, "gamma", "expectile", "beta", "max_weight")
    return offline_q_dataflow(config, config.make_learner(policy, loss, optimizer, loss_schedules=schedules))
