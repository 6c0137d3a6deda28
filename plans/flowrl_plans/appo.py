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
    max_in_flight: int = option(2, "Open requests for each worker.", at_least=1)
    batch_rows: int | None = option(None, "Rows in each batch: whole fragments. By default, one.", at_least=1)
    epochs: int = option(4, "Passes over each batch.", at_least=1)
    minibatches: int = option(2, "Updates in each pass, each on a share of the batch's columns.", at_least=1)
    target_every_updates: int | None = option(
        None, "Updates between copies to the target network. By default, those for all open requests.", at_least=1
    )
    clip: float = option(0.2, "How far the probability ratio may move from 1.", above=0)
    kl_weight: float = option(0.2, "The first weight of the KL from the target network.", at_least=0)
    kl_target: float | None = option(0.01, "The KL that its weight adapts to. With none, it is fixed.", above=0)

    def check(self) -> None:
        super().check()
        if not self.kl_weight:
            self.refuse_idle("kl_target", because="kl_weight is 0")


def _updates_in_flight(config: APPOConfig) -> int:
    """How stale a fragment can be. A target that moves more often drifts from the workers, and training fails."""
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
    """Asynchronous PPO with V-trace and a target network."""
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
