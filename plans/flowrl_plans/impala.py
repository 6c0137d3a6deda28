"""IMPALA (Espeholt et al., 2018)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    AsyncGather,
    BroadcastWeights,
    ConcatBatches,
    Exploration,
    IMPALALoss,
    Loss,
    Network,
    ParallelRollouts,
    Stream,
    TrainOneStep,
    TrainResult,
    option,
)
from flowrl_plans.on_policy import OnPolicyConfig, make_actor_critic
from flowrl_plans.prefetching import PrefetchConfig, prefetching


class IMPALAConfig(OnPolicyConfig, PrefetchConfig):
    """The settings of `impala`."""

    num_workers: int = 2
    max_in_flight: int = option(2, "How many requests for fragments each worker may have open at once.", at_least=1)
    batch_rows: int | None = option(
        None,
        "Rows in each training batch, a multiple of envs_per_worker x fragment_length. By default, one fragment.",
        at_least=1,
    )
    gae_lambda: float = 1.0
    max_rho: float = option(1.0, "V-trace's upper limit on the probability ratio that weights each TD error.", above=0)
    max_c: float = option(
        1.0, "V-trace's upper limit on the probability ratio that carries later errors back.", above=0
    )
    entropy_weight: float = 0.001


@IMPALAConfig.plan_function
def impala(
    config: IMPALAConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Actor-critic on stale experience, corrected by V-trace: one update on each batch as it arrives.

    This is IMPALA (Espeholt et al., 2018). In `IMPALALoss`, V-trace corrects from the worker's policy to the learner's.
    Unlike the paper, the loss is a mean over rows and not a sum, the optimizer is Adam, and observations and rewards
    are normalized by default.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `ActorCritic`.
        loss: Your own `Loss`, in place of `IMPALALoss`.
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
    terms = ("gamma", "gae_lambda", "max_rho", "max_c", "value_weight", "entropy_weight")
    loss = config.make_loss(IMPALALoss, loss, *terms)
    learner = config.make_learner(policy, loss, optimizer, loss_schedules=schedules)
    plan = (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | AsyncGather(max_in_flight=config.max_in_flight)
        | ConcatBatches(rows=config.batch_rows or config.fragment_rows)
        | TrainOneStep(learner)
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
    return prefetching(config, plan)
