"""PPO (Schulman et al., 2017)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    GAE,
    BroadcastWeights,
    ConcatBatches,
    ConfigError,
    Exploration,
    Loss,
    Network,
    ParallelRollouts,
    PPOLoss,
    Stream,
    SyncGather,
    TrainOneStep,
    TrainResult,
    option,
)
from flowrl_plans.on_policy import OnPolicyConfig, make_actor_critic


class PPOConfig(OnPolicyConfig):
    """The settings of `ppo`."""

    fragment_length: int = 128
    batch_rows: int | None = option(
        None, "Rows in each batch: whole rounds of all workers. By default, one.", at_least=1
    )
    epochs: int = option(10, "Passes over each batch.", at_least=1)
    minibatches: int = option(8, "Updates in each pass.", at_least=1)
    clip: float = option(0.2, "How far the probability ratio may move from 1.", above=0)

    def check(self) -> None:
        super().check()
        if self.batch_rows is not None and self.batch_rows % self.round_rows:
            nearest = max(1, round(self.batch_rows / self.round_rows)) * self.round_rows
            raise ConfigError(
                f"batch_rows is {self.batch_rows}, but PPO trains on whole rounds of {self.round_rows} rows "
                f"(workers x envs_per_worker x fragment_length); use a multiple, such as {nearest}"
            )


@PPOConfig.plan_function
def ppo(
    config: PPOConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Proximal policy optimization: synchronous and on-policy.

    A loss of your own finds `advantage` and `value_target` in its batch.
    """
    policy = make_actor_critic(config, network, exploration)
    workers = config.make_workers(policy)
    loss = config.make_loss(PPOLoss, loss, "clip", "value_weight", "entropy_weight")
    gae = GAE(gamma=config.gamma, gae_lambda=config.gae_lambda)
    passes = {"epochs": config.epochs, "minibatches": config.minibatches, "shuffle": "rows"}
    learner = config.make_learner(policy, loss, optimizer, prepare=gae, loss_schedules=schedules, **passes)
    return (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | SyncGather()
        | ConcatBatches(rows=config.batch_rows or config.round_rows)
        | TrainOneStep(learner)
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
