"""APPO: PPO on stale experience, as in IMPACT (Luo et al., 2020)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    APPOLoss,
    AsyncGather,
    BroadcastWeights,
    ConcatBatches,
    Exploration,
    Loss,
    Network,
    ParallelRollouts,
    Stream,
    TrainOneStep,
    TrainResult,
    UpdateTargetNetwork,
    option,
)
from flowrl_plans.on_policy import OnPolicyConfig, make_actor_critic
from flowrl_plans.prefetching import PrefetchConfig, prefetching


class APPOConfig(OnPolicyConfig, PrefetchConfig):
    """The settings of `appo`."""

    num_workers: int = 2
    envs_per_worker: int = 32
    max_in_flight: int = option(2, "How many requests for fragments each worker may have open at once.", at_least=1)
    batch_rows: int | None = option(
        None,
        "Rows in each training batch, a multiple of envs_per_worker x fragment_length. By default, one fragment.",
        at_least=1,
    )
    epochs: int = option(4, "The number of training passes over each batch.", at_least=1)
    minibatches: int = option(
        2, "The number of updates in each pass over a batch. Each takes a share of the batch's envs.", at_least=1
    )
    target_every_updates: int | None = option(
        None,
        "Updates between copies of the weights to the target network. By default, as many as the workers' open "
        "requests lead to.",
        at_least=1,
    )
    clip: float = option(
        0.2, "How far an action's probability ratio may move from 1 before the objective is clipped.", above=0
    )
    kl_weight: float = option(
        0.2, "The initial weight of the penalty on the KL divergence from the target network.", at_least=0
    )
    kl_target: float | None = option(
        0.01, "The KL divergence that the penalty's weight adapts to reach. With none, the weight is fixed.", above=0
    )

    def check(self) -> None:
        super().check()
        if not self.kl_weight:
            self.refuse_idle("kl_target", because="kl_weight is 0")


def _updates_in_flight(config: APPOConfig) -> int:
    """Returns how many updates old a fragment can be. A target that moves more often drifts from the workers."""
    batches = -(-config.round_rows * config.max_in_flight // (config.batch_rows or config.fragment_rows))
    return (batches + config.prefetch_batches) * config.epochs * config.minibatches


@APPOConfig.plan_function
def appo(
    config: APPOConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Asynchronous PPO with V-trace and a target network.

    This is PPO on stale experience, after IMPACT (Luo et al., 2020). `APPOLoss` clips the probability ratio around a
    target network, V-trace (Espeholt et al., 2018) corrects from the worker's policy to the target's, and an adaptive
    KL penalty keeps the policy near the target.

    If the target moves much more often than fragments age, it drifts from the workers' policy, and learning can stop.
    So by default `target_every_updates` is the number of updates that the workers' open requests amount to.

    Unlike the paper, the plan has no circular buffer: each batch gets all its `epochs` at once. Advantages are
    standardized, and observations and rewards are normalized by default.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `ActorCritic`.
        loss: Your own `Loss`, in place of `APPOLoss`.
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
    terms = ("gamma", "gae_lambda", "clip", "value_weight", "entropy_weight", "kl_weight", "kl_target")
    loss = config.make_loss(APPOLoss, loss, *terms)
    learner = config.make_learner(
        policy, loss, optimizer, epochs=config.epochs, minibatches=config.minibatches, loss_schedules=schedules
    )
    plan = (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | AsyncGather(max_in_flight=config.max_in_flight)
        | ConcatBatches(rows=config.batch_rows or config.fragment_rows)
        | TrainOneStep(learner)
        | UpdateTargetNetwork(learner, every_updates=config.target_every_updates or _updates_in_flight(config))
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
    return prefetching(config, plan)
