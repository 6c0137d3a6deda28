"""R2D2 (Kapturowski et al., 2019)."""

from collections.abc import Mapping
from typing import Literal

from optax import GradientTransformation, Schedule

from flowrl import (
    ApexEpsilons,
    Config,
    ConfigError,
    DQNLoss,
    Exploration,
    Loss,
    Network,
    SequenceConfig,
    Stream,
    TrainResult,
    option,
)
from flowrl_plans.apex import ApexConfig, apex_dataflow
from flowrl_plans.q_learning import make_q_network


class R2D2Config(ApexConfig, SequenceConfig):
    """The settings of `r2d2`."""

    memory: Literal["none", "lstm", "gru"] = "lstm"
    fragment_length: int = 16
    burn_in: int | None = option(
        8, "The number of earlier rows that warm up the memory before each replayed sequence.", at_least=0
    )
    n_step: int = 5
    priority_alpha: float = 0.9
    priority_beta: float = 0.6
    rescale_values: bool = option(
        True, "Learn roughly the signed square root of each value, so that rewards may have any size."
    )


@R2D2Config.plan_function
def r2d2(
    config: R2D2Config,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Ape-X with memory: sequences with stored state and a burn-in, for Discrete actions.

    This is R2D2 (Kapturowski et al., 2019): `apex` with an LSTM. Each sequence is stored with the state that the worker
    had, and begins with `burn_in` rows that warm the state up and pass no gradient. A sequence's priority is 0.9 times
    its largest error plus 0.1 times its mean error. The network learns rescaled values, so rewards need no clipping.
    `batch_size` counts rows: 512 rows are 32 sequences of 16.

    Unlike the paper, sequences overlap only in their burn-in, so each row is trained in exactly one sequence. A
    sequence may span episodes, with the state reset between them. The loss is Huber's, and the previous action and
    reward are inputs only with `observe_previous`.

    Args:
        config: The settings.
        network: Your own `Network`, in place of a recurrent `QNetwork`. It returns `Outputs(q=...)`.
        loss: Your own `Loss`, in place of `DQNLoss`. It must output `td_error`.
        optimizer: An Optax optimizer, in place of Adam.
        exploration: Your own `Exploration`, in place of `ApexEpsilons`.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed. Also if
            `quantiles` is set together with `rescale_values`, because the mean of rescaled quantiles is not an action's
            value.
    """
    if Config.built_in(config).quantiles and config.rescale_values and loss is None:
        raise ConfigError("quantiles needs rescale_values turned off, because the mean of rescaled quantiles is not Q")
    epsilons = ApexEpsilons(base=config.epsilon_base, alpha=config.epsilon_alpha)
    exploration = R2D2Config.make_exploration(config, epsilons, exploration, "epsilon_base", "epsilon_alpha")
    policy = config.make_policy(make_q_network(config, network), exploration=exploration)
    loss = config.make_loss(DQNLoss, loss, "gamma", "double", "rescale_values")
    learner = config.make_learner(policy, loss, optimizer, loss_schedules=schedules)
    return apex_dataflow(config, learner).insert_after("NStepReturns", config.make_sequences())
