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
    epsilon_start: float = option(1.0, "The share of random actions at the start of the run.", at_least=0, at_most=1)
    epsilon_end: float = option(0.05, "The share of random actions after epsilon_env_steps.", at_least=0, at_most=1)
    epsilon_env_steps: int = option(
        10_000, "Env steps over which the share of random actions moves from epsilon_start to epsilon_end.", at_least=1
    )


def make_epsilon(config: DQNConfig, own: Exploration | None) -> Exploration:
    """Returns the user's own exploration, or else an epsilon that falls as the config says."""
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
    """Deep Q-learning (double, dueling, n-step, prioritized): synchronous, for Discrete actions.

    This is DQN (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016), a dueling head (Wang et al.,
    2016), n-step returns and proportional prioritized replay (Schaul et al., 2016). Collecting and training alternate,
    at `rows_per_env_step`. Set `double=False, dueling=False, n_step=1, priority_alpha=0` for the plain algorithm.

    Unlike the papers, `priority_beta` is constant, the dueling head shares all its hidden layers, and the batches of
    `updates_per_sample` updates are drawn before any of their priorities is updated. Rewards are clipped only with
    `clip_rewards`.

    Two more extensions combine with each other and with the rest, here and in `apex`, `r2d2` and `ppo_dqn`:

    - `quantiles` learns that many quantiles of each action's return, and acts on their mean (Dabney et al., 2018).
      `DQNLoss` has the details.
    - `noisy` puts learned noise on the weights of the layers after the torso (Fortunato et al., 2018), so a CNN and a
      memory have none. Each env draws new noise at each step, and greedy evaluation uses none. In an update, the online
      and the target network draw separately, and the rows of a batch share a draw. Epsilon still applies, so set
      `epsilon_start` and `epsilon_end` to 0 to explore by the noise alone.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `QNetwork`. It returns `Outputs(q=...)`. A recurrent one needs
            `n_step=1`, because the plan replays single transitions; `r2d2` replays sequences.
        loss: Your own `Loss`, in place of `DQNLoss`. For prioritized replay it must output `td_error`.
        optimizer: An Optax optimizer, in place of Adam.
        exploration: Your own `Exploration`, in place of `EpsilonGreedy`.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
    policy = config.make_policy(make_q_network(config, network), exploration=make_epsilon(config, exploration))
    loss = config.make_loss(DQNLoss, loss, "gamma", "double")
    return dqn_dataflow(config, config.make_learner(policy, loss, optimizer, loss_schedules=schedules))


def dqn_dataflow(config: ReplayConfig, learner: Learner | PolicyStore) -> Stream[TrainResult]:
    """Returns the stages of `dqn`, `td3` and `sac`, which collect and train in turns through a buffer in the driver."""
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
