"""DQN (Mnih et al., 2015), with double Q-learning, a dueling head, n-step returns and prioritized replay."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    BroadcastWeights,
    Concurrently,
    DQNLoss,
    EpsilonGreedy,
    Exploration,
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
    SyncGather,
    TrainOneStep,
    TrainResult,
    UpdatePriorities,
    UpdateTargetNetwork,
    option,
)
from flowrl_plans.q_learning import QLearningConfig, make_q_network


class DQNConfig(QLearningConfig):
    """The settings of `dqn`."""

    fragment_length: int = 4
    learning_rate: float = 1e-3
    max_gradient_norm: float | None = 10.0
    eval_every_updates: int = 1000
    epsilon_start: float = option(1.0, "The first share of random actions.", at_least=0, at_most=1)
    epsilon_end: float = option(0.05, "The last share of random actions.", at_least=0, at_most=1)
    epsilon_env_steps: int = option(10_000, "Env steps from the first to the last.", at_least=1)


def make_epsilon(config: DQNConfig, own: Exploration | None) -> Exploration:
    """The user's own exploration, or else an epsilon that falls."""
    falls = EpsilonGreedy(start=config.epsilon_start, end=config.epsilon_end, decay_env_steps=config.epsilon_env_steps)
    return DQNConfig.make_exploration(config, falls, own, "epsilon_start", "epsilon_end", "epsilon_env_steps")


@DQNConfig.plan_function
def dqn(
    config: DQNConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Deep Q-learning (double, dueling, n-step, prioritized): synchronous, for Discrete actions."""
    policy = config.make_policy(make_q_network(config, network), exploration=make_epsilon(config, exploration))
    loss = config.make_loss(DQNLoss, loss, "gamma", "double")
    return dqn_dataflow(config, config.make_learner(policy, loss, optimizer, loss_schedules=schedules))


def dqn_dataflow(config: ReplayConfig, learner: Learner | PolicyStore) -> Stream[TrainResult]:
    """Collects and trains in turns, through a buffer in the driver. TD3 and SAC are wired the same way."""
    workers, replay = config.make_workers(learner.policy), config.make_replay()
    collect = (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | NStepReturns(n=config.n_step, gamma=config.gamma)
        | SyncGather()
        | StoreToReplay(replay)
    )
    train = (
        Replay(replay, batch_size=config.batch_size, updates_per_sample=config.updates_per_sample)
        | SyncGather()
        | ReplayConfig.make_mixing(config, learner)
        | TrainOneStep(learner)
        | UpdatePriorities(replay)
        | UpdateTargetNetwork(learner, every_updates=config.target_every_updates, tau=config.target_tau)
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
    return Concurrently(collect=collect, train=train, schedule=ReplayConfig.make_ratio(config, replay))
