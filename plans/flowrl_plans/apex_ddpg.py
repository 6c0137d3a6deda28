"""Ape-X DPG (Horgan et al., 2018)."""

from optax import GradientTransformation

from flowrl import (
    AsyncGather,
    BroadcastWeights,
    Concurrently,
    InitialPriorities,
    Loss,
    Network,
    NStepReturns,
    ParallelRollouts,
    Replay,
    ReplayRatio,
    StoreToReplay,
    Stream,
    TrainOneStep,
    TrainResult,
    UpdatePriorities,
    UpdateTargetNetwork,
    option,
)
from flowrl_plans.apex import ShardedConfig
from flowrl_plans.ddpg import DDPGConfig


class ApexDDPGConfig(DDPGConfig, ShardedConfig):
    """The settings of `apex-ddpg`."""

    num_workers: int = 2
    envs_per_worker: int = 8
    fragment_length: int = 32
    warmup_rows: int = 5_000
    batch_size: int = 256
    updates_per_sample: int = 8
    rows_per_env_step: float = 32.0
    n_step: int = 3
    priority_alpha: float = option(0.6, "How much priorities count.", above=0, at_most=1)
    target_tau: float = 0.01
    eval_every_updates: int = 500
    action_noise: float = 0.3


def apex_ddpg(
    config: ApexDDPGConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
) -> Stream[TrainResult]:
    """Ape-X with DDPG's learner: many noisy workers and a sharded prioritized buffer, for Box actions."""
    learner = config.make_td3_learner(network, loss, actor_loss, optimizer)
    workers, replay = config.make_workers(learner.policy), config.make_replay(config.num_shards)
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
        | TrainOneStep(learner)
        | UpdatePriorities(replay)
        | UpdateTargetNetwork(learner, every_updates=config.target_every_updates, tau=config.target_tau)
        | BroadcastWeights(learner, workers, every_updates=config.broadcast_every_updates)
        | config.make_evaluation(learner)
    )
    ratio = ReplayRatio(replay, rows_per_env_step=config.rows_per_env_step)
    return Concurrently(collect=collect, train=train, schedule=ratio)
