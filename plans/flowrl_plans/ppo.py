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
        None,
        "Rows in each training batch, a multiple of workers x envs_per_worker x fragment_length. By default, one "
        "fragment from each worker.",
        at_least=1,
    )
    epochs: int = option(10, "The number of training passes over each batch.", at_least=1)
    minibatches: int = option(8, "The number of minibatches, and so of updates, in each pass over a batch.", at_least=1)
    clip: float = option(
        0.2, "How far an action's probability ratio may move from 1 before the objective is clipped.", above=0
    )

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

    This is PPO (Schulman et al., 2017), with the clipped objective of `PPOLoss` and advantages from `GAE`. Each batch
    holds whole rounds, in which every worker sends one fragment, so all its rows come from the current weights.
    Advantages are standardized over the batch before it is shuffled into minibatches. The value loss is not clipped.
    Unlike the paper, the plan normalizes observations and rewards by default.

    `batch_rows` must be a multiple of the number of workers times `envs_per_worker` times `fragment_length`, also when
    a resumed run changes one of those. With memory, a minibatch holds whole columns (one env's part of a fragment), so
    `minibatches` must divide the number of envs.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `ActorCritic`.
        loss: Your own `Loss`, in place of `PPOLoss`. Its batch has the fields `advantage` and `value_target`.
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
