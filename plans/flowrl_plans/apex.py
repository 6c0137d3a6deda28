"""Ape-X DQN (Horgan et al., 2018)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    ApexEpsilons,
    AsyncGather,
    BroadcastWeights,
    Concurrently,
    DQNLoss,
    Exploration,
    InitialPriorities,
    Learner,
    Loss,
    Network,
    NStepReturns,
    ParallelRollouts,
    PolicyStore,
    Replay,
    ReplayConfig,
    StoreToReplay,
    Stream,
    TrainOneStep,
    TrainResult,
    UpdatePriorities,
    UpdateTargetNetwork,
    option,
)
from flowrl_plans.prefetching import PrefetchConfig, prefetching
from flowrl_plans.q_learning import QLearningConfig, make_q_network


class ShardedConfig(ReplayConfig, PrefetchConfig):
    """The settings of any plan that is distributed as Ape-X is."""

    num_shards: int = option(2, "The number of processes that each hold a part of the replay buffer.", at_least=1)
    max_in_flight: int = option(
        2, "How many requests each worker and each replay shard may have open at once.", at_least=1
    )
    broadcast_every_updates: int = option(8, "The number of updates after which workers get new weights.", at_least=1)


class ApexConfig(ShardedConfig, QLearningConfig):
    """The settings of `apex`."""

    num_workers: int = 2
    learning_rate: float = 1e-3
    max_gradient_norm: float | None = 40.0
    capacity: int = 200_000
    warmup_rows: int = 5_000
    batch_size: int = 512
    updates_per_sample: int = 4
    rows_per_env_step: float = 8.0
    target_every_updates: int = 100
    eval_every_updates: int = 250
    priority_alpha: float = option(
        0.6, "Replay draws rows in proportion to their priority raised to this power.", above=0, at_most=1
    )
    epsilon_base: float = option(
        0.4, "The share of random actions for the worker or env that explores most.", at_least=0, at_most=1
    )
    epsilon_alpha: float = option(
        7.0,
        "Spreads the shares of random actions: the smallest share is epsilon_base ** (1 + epsilon_alpha).",
        at_least=0,
    )


@ApexConfig.plan_function
def apex(
    config: ApexConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Distributed prioritized replay: many exploring workers and a sharded buffer, for Discrete actions.

    This is Ape-X (Horgan et al., 2018). It has the loss of `dqn`, and a fixed epsilon for each worker, or with fewer
    than 8 workers, for each env. Workers compute the first priorities of their rows, and send the rows to the replay
    shards without passing the driver.

    Unlike the paper, collecting and training are tied together at `rows_per_env_step`, so that results do not depend on
    the machine's speed. Each shard normalizes its importance weights by itself. Workers deal their fragments to the
    shards in turn, so the `n_step` observations at a fragment's end take a slot in two shards.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `QNetwork`. It returns `Outputs(q=...)`.
        loss: Your own `Loss`, in place of `DQNLoss`. It must output `td_error`.
        optimizer: An Optax optimizer, in place of Adam.
        exploration: Your own `Exploration`, in place of `ApexEpsilons`.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
    epsilons = ApexEpsilons(base=config.epsilon_base, alpha=config.epsilon_alpha)
    exploration = ApexConfig.make_exploration(config, epsilons, exploration, "epsilon_base", "epsilon_alpha")
    policy = config.make_policy(make_q_network(config, network), exploration=exploration)
    loss = config.make_loss(DQNLoss, loss, "gamma", "double")
    return apex_dataflow(config, config.make_learner(policy, loss, optimizer, loss_schedules=schedules))


def apex_dataflow(config: ShardedConfig, learner: Learner | PolicyStore) -> Stream[TrainResult]:
    """Returns the stages of `apex`, `apex_ddpg` and `r2d2`: workers fill the shards while the learner samples them."""
    workers, replay = config.make_workers(learner.policy), config.make_replay(num_shards=config.num_shards)
    collect = (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | NStepReturns(n=config.n_step, gamma=config.gamma)
        | InitialPriorities(learner)
        | StoreToReplay(replay)
        | AsyncGather(max_in_flight=config.max_in_flight)
    )
    train = (
        Replay(replay, batch_size=config.batch_size, updates_per_sample=config.updates_per_sample)
        | AsyncGather(max_in_flight=config.max_in_flight)
        | ReplayConfig.make_mixing(config, learner)
        | TrainOneStep(learner)
        | UpdatePriorities(replay)
        | UpdateTargetNetwork(learner, every_updates=config.target_every_updates, tau=config.target_tau)
        | BroadcastWeights(learner, workers, every_updates=config.broadcast_every_updates)
        | config.make_evaluation(learner)
    )
    ratio = ReplayConfig.make_ratio(config, replay)
    return Concurrently(collect=collect, train=prefetching(config, train), schedule=ratio)
