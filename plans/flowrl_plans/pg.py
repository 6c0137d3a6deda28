"""The vanilla policy gradient: REINFORCE with a baseline (Williams, 1992)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import Exploration, Loss, Network, Stream, TrainResult
from flowrl_plans.a2c import A2CConfig, a2c


class PGConfig(A2CConfig):
    """The settings of `pg`."""

    envs_per_worker: int = 8
    fragment_length: int = 256
    learning_rate: float = 5e-3
    gae_lambda: float = 1.0
    standardize_advantages: bool = True


@PGConfig.plan_function
def pg(
    config: PGConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """The vanilla policy gradient: whole returns over long fragments, less a learned baseline.

    This is REINFORCE with a baseline (Williams, 1992). It has the stages of `a2c`, with fragments of 256 steps,
    `gae_lambda=1` and standardized advantages. Unlike the paper, it does not wait for episodes to end: where a fragment
    or a time limit cuts an episode off, the baseline stands for the rest of the return.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `ActorCritic`.
        loss: Your own `Loss`, in place of `PolicyGradientLoss`. Its batch has the fields `advantage` and
            `value_target`.
        optimizer: An Optax optimizer, in place of Adam.
        exploration: Your own `Exploration`, in place of sampling from the policy. It must be `on_policy`.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
    return a2c(config, network=network, loss=loss, optimizer=optimizer, exploration=exploration, schedules=schedules)
