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

    critics: int = option(2, "The built-in network's critics, whose quantiles are pooled.", at_least=1)
    quantiles: int = option(25, "Quantiles of the return that each critic gives.", at_least=1)
    dropped_quantiles: int = option(2, "For each critic, how many of the pool's highest targets leave out.", at_least=0)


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

    `loss` is the critics'. The `action_values` of a network of your own gives [N, critics * quantiles].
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
