"""TQC (Kuznetsov et al., 2020)."""

import functools
from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    Exploration,
    Loss,
    Network,
    QActorCritic,
    SACActorLoss,
    Stream,
    TQCCriticLoss,
    TrainResult,
    option,
)
from flowrl_plans.dqn import dqn_dataflow
from flowrl_plans.sac_variants import SACVariantConfig, make_box_policy


class TQCConfig(SACVariantConfig):
    """The settings of `tqc`."""

    critics: int = option(
        2, "The number of critics in the built-in network. Targets pool the quantiles of all of them.", at_least=1
    )
    quantiles: int = option(25, "The number of quantiles of the return that each critic learns.", at_least=1)
    dropped_quantiles: int = option(
        2, "How many of the highest pooled quantiles the targets leave out, for each critic.", at_least=0
    )


@TQCConfig.plan_function
def tqc(
    config: TQCConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Truncated quantile critics: SAC with distributional critics, for Box actions.

    This is TQC (Kuznetsov et al., 2020): `sac` with critics that each give `quantiles` quantiles of the return. The
    target pools the quantiles of all critics, and leaves out the highest `dropped_quantiles` for each critic. Raise
    that setting if the critics overestimate. The actor maximizes the mean of all quantiles.

    The defaults have the paper's 25 quantiles with 2 dropped, but only two critics of the actor's size. The preset
    `tqc-mujoco` has the paper's five critics with three layers of 512.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `QActorCritic`. Its `action_values` returns [N, critics * quantiles],
            critic by critic.
        loss: Your own `Loss` for the critics, in place of `TQCCriticLoss`.
        actor_loss: Your own `Loss` for the actor, in place of `SACActorLoss`.
        optimizer: An Optax optimizer, in place of Adam. The critics and the actor each keep a state of their own.
        exploration: Your own `Exploration`, in place of `RandomAtFirst`.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
    if network is not None and loss is not None:
        config.refuse_idle("quantiles", because="the plan was given a network and a loss of your own")
    policy = make_box_policy(config, functools.partial(QActorCritic, quantiles=config.quantiles), network, exploration)
    truncated = functools.partial(TQCCriticLoss, temperature=config.temperature, quantiles=config.quantiles)
    on_the_mean = functools.partial(SACActorLoss, mean_of_critics=True)
    losses = {
        "critic": config.make_loss(truncated, loss, "gamma", "dropped_quantiles"),
        "actor": config.make_loss(on_the_mean, actor_loss, "temperature", "temperature_rate", "target_entropy"),
    }
    learner = config.make_learner(policy, losses, optimizer, loss_schedules=schedules)
    return dqn_dataflow(config, learner).insert_after("NStepReturns", config.make_sequences())
