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
    epochs: int = option(4, "The number of training passes over each batch.", at_least=1)
    minibatches: int = option(
        16, "The number of minibatches, and so of updates, in each pass over a batch.", at_least=1
    )
    q_lambda: float = option(
        0.95, "The lambda of the targets: 0 gives one-step targets, and 1 gives whole returns.", at_least=0, at_most=1
    )
    epsilon_start: float = option(1.0, "The share of random actions at the start of the run.", at_least=0, at_most=1)
    epsilon_end: float = option(0.2, "The share of random actions after epsilon_env_steps.", at_least=0, at_most=1)
    epsilon_env_steps: int = option(
        100_000, "Env steps over which the share of random actions moves from epsilon_start to epsilon_end.", at_least=1
    )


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

    This is PQN (Gallici et al., 2025). Layer normalization and many envs keep it stable. It has the stages of `ppo`:
    `QLambda` computes targets for each round of fragments, and `PQNLoss` fits them for `epochs` passes.

    The defaults are the authors' for CartPole, but with smaller layers and a higher, constant learning rate. The
    presets `pqn-classic` and `pqn-atari` have the authors' sizes and learning rates. Unlike the paper, the optimizer is
    Adam and not RAdam, and on the classic tasks normalized rewards replace a fixed reward scale.

    Args:
        config: The settings.
        network: Your own `Network`, in place of a `QNetwork` with layer normalization. It returns `Outputs(q=...)`.
        loss: Your own `Loss`, in place of `PQNLoss`. Its batch has the field `value_target`.
        optimizer: An Optax optimizer, in place of Adam.
        exploration: Your own `Exploration`, in place of `EpsilonGreedy`.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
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
