"""PQN (Gallici et al., 2025)."""

import functools
from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    BroadcastWeights,
    ConcatBatches,
    EpsilonGreedy,
    Exploration,
    Loss,
    MemoryConfig,
    Network,
    ParallelRollouts,
    PQNLoss,
    QLambda,
    QNetwork,
    Stream,
    SyncGather,
    TrainOneStep,
    TrainResult,
    option,
)


class PQNConfig(MemoryConfig):
    """The settings of `pqn`."""

    envs_per_worker: int = 32
    fragment_length: int = 64
    hidden_sizes: tuple[int, ...] = (128, 128)
    normalize_rewards: bool = True
    max_gradient_norm: float | None = 10.0
    eval_every_updates: int = 320
    epochs: int = option(4, "Passes over each batch.", at_least=1)
    minibatches: int = option(16, "Updates in each pass.", at_least=1)
    q_lambda: float = option(0.95, "0 gives one-step targets, and 1 whole returns.", at_least=0, at_most=1)
    epsilon_start: float = option(1.0, "The first share of random actions.", at_least=0, at_most=1)
    epsilon_end: float = option(0.2, "The last share of random actions.", at_least=0, at_most=1)
    epsilon_env_steps: int = option(100_000, "Env steps from the first to the last.", at_least=1)


@PQNConfig.plan_function
def pqn(
    config: PQNConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Parallelised Q-network: Q(lambda) on fresh rows, with no replay and no target, for Discrete actions.

    A loss of your own finds `value_target` in its batch.
    """
    falls = EpsilonGreedy(start=config.epsilon_start, end=config.epsilon_end, decay_env_steps=config.epsilon_env_steps)
    exploration = config.make_exploration(falls, exploration, "epsilon_start", "epsilon_end", "epsilon_env_steps")
    network = config.make_network(functools.partial(QNetwork, dueling=False, layer_norm=True), network)
    policy = config.make_policy(network, exploration=exploration)
    workers, loss = config.make_workers(policy), config.make_loss(PQNLoss, loss)
    targets = QLambda(gamma=config.gamma, q_lambda=config.q_lambda)
    passes = {"epochs": config.epochs, "minibatches": config.minibatches, "shuffle": "rows"}
    learner = config.make_learner(policy, loss, optimizer, prepare=targets, loss_schedules=schedules, **passes)
    return (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | SyncGather()
        | ConcatBatches(rows=config.round_rows)
        | TrainOneStep(learner)
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
