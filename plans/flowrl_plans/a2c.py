"""A2C: the synchronous form of A3C (Mnih et al., 2016)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    GAE,
    BroadcastWeights,
    ConcatBatches,
    Exploration,
    Loss,
    Network,
    ParallelRollouts,
    PolicyGradientLoss,
    Stream,
    SyncGather,
    TrainOneStep,
    TrainResult,
    option,
)
from flowrl_plans.on_policy import OnPolicyConfig, make_actor_critic


class A2CConfig(OnPolicyConfig):
    """The settings of `a2c`."""

    fragment_length: int = 16
    standardize_advantages: bool = option(
        False, "Shift and scale each batch's advantages to mean 0 and standard deviation 1."
    )


def make_advantages(config: A2CConfig) -> GAE:
    return GAE(gamma=config.gamma, gae_lambda=config.gae_lambda, standardize=config.standardize_advantages)


@A2CConfig.plan_function
def a2c(
    config: A2CConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Advantage actor-critic: one update on each round of all workers.

    This is the synchronous form of A3C (Mnih et al., 2016), with `PolicyGradientLoss`. Advantages come from `GAE`;
    `gae_lambda=1` gives the paper's n-step returns. Unlike the paper, the plan uses Adam, and normalizes observations
    and rewards by default.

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
    policy = make_actor_critic(config, network, exploration)
    workers = config.make_workers(policy)
    loss = config.make_loss(PolicyGradientLoss, loss, "value_weight", "entropy_weight")
    learner = config.make_learner(policy, loss, optimizer, prepare=make_advantages(config), loss_schedules=schedules)
    return (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | SyncGather()
        | ConcatBatches(rows=config.round_rows)
        | TrainOneStep(learner)
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
