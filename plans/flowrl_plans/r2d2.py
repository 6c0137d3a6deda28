"""R2D2 (Kapturowski et al., 2019)."""

from typing import Literal

from optax import GradientTransformation

from flowrl import (
    ApexEpsilons,
    AsyncGather,
    BroadcastWeights,
    Concurrently,
    DQNLoss,
    InitialPriorities,
    Loss,
    Network,
    NStepReturns,
    ParallelRollouts,
    QNetwork,
    Replay,
    ReplayRatio,
    SequenceConfig,
    StoreToReplay,
    Stream,
    TrainOneStep,
    TrainResult,
    UpdatePriorities,
    UpdateTargetNetwork,
    option,
)
from flowrl_plans.apex import ApexConfig


class R2D2Config(ApexConfig, SequenceConfig):
    """The settings of `r2d2`."""

    memory: Literal["none", "lstm", "gru"] = "lstm"
    fragment_length: int = 16
    burn_in: int | None = option(8, "Earlier rows that warm up the memory before a sequence.", at_least=0)
    n_step: int = 5
    priority_alpha: float = 0.9
    priority_beta: float = 0.6
    rescale_values: bool = option(True, "Learn the square root of each value, so that rewards may have any size.")


def r2d2(
    config: R2D2Config,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
) -> Stream[TrainResult]:
    """Ape-X with memory: sequences with stored state and a burn-in, for Discrete actions."""
    epsilons = ApexEpsilons(base=config.epsilon_base, alpha=config.epsilon_alpha)
    policy = config.make_policy(config.make_network(QNetwork, network, "dueling"), epsilons)
    workers, replay = config.make_workers(policy), config.make_replay(config.num_shards)
    loss = config.make_loss(DQNLoss, loss, "gamma", "double", "rescale_values")
    learner = config.make_learner(policy, loss, optimizer)
    collect = (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | NStepReturns(n=config.n_step, gamma=config.gamma)
        | config.make_sequences()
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
