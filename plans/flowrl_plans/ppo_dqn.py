"""PPO and DQN side by side, on different agents of one env: the example of composing algorithms."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal

from optax import Schedule

import flowrl
from flowrl import (
    BroadcastWeights,
    ConcatBatches,
    Concurrently,
    Exploration,
    Fork,
    NStepReturns,
    ParallelRollouts,
    Replay,
    ReplayRatio,
    SelectPolicies,
    StoreToReplay,
    Stream,
    SyncGather,
    TrainOneStep,
    TrainResult,
    UpdatePriorities,
    UpdateTargetNetwork,
    option,
)
from flowrl_plans.dqn import DQNConfig, make_epsilon
from flowrl_plans.q_learning import make_q_network


class PPODQNConfig(DQNConfig):
    """The settings of `ppo-dqn`: those of `dqn`, and a few for PPO. The env's agents alternate between the two."""

    env: str | Callable[..., Any] = "flowrl/TwoCartPoles-v1"
    policies: Literal["separate"] = option(
        "separate", "This is always separate, because the plan has the two policies ppo and dqn."
    )
    fragment_length: int = 16
    epsilon_env_steps: int = 20_000
    ppo_batch_rows: int = option(
        2048, "Rows in each of PPO's training batches, which must hold whole fragments.", at_least=1
    )
    ppo_epochs: int = option(10, "The number of training passes that PPO makes over each batch.", at_least=1)
    ppo_minibatches: int = option(8, "The number of updates in each of PPO's passes over a batch.", at_least=1)


def _make_store(
    config: PPODQNConfig, exploration: Exploration | None, schedules: Mapping[str, Schedule]
) -> flowrl.PolicyStore:
    agents = config.make_env().agent_spaces or {}
    if len(agents) < 2:
        raise flowrl.ConfigError(f"ppo-dqn needs an env with at least two agents, such as {PPODQNConfig.env}")
    first, second, *_ = agents.values()
    of_dqn = {name: one for name, one in schedules.items() if name in vars(flowrl.DQNLoss())}
    ppo = config.make_learner(
        config.make_kind(config.make_network(flowrl.ActorCritic), first, name="ppo"),
        flowrl.PPOLoss(),
        prepare=flowrl.GAE(gamma=config.gamma),
        epochs=config.ppo_epochs,
        minibatches=config.ppo_minibatches,
        shuffle="rows",
        loss_schedules={name: one for name, one in schedules.items() if name not in of_dqn} or None,
    )
    q_network = make_q_network(config, None)
    dqn = config.make_learner(
        config.make_kind(q_network, second, name="dqn", exploration=make_epsilon(config, exploration)),
        config.make_loss(flowrl.DQNLoss, None, "gamma", "double"),
        loss_schedules=of_dqn or None,
    )
    match = flowrl.FixedSeats(dict(zip(agents, itertools.cycle(["ppo", "dqn"]))))
    return flowrl.PolicyStore(ppo, dqn, match=match, cache_size=config.policy_cache, seed=config.seed)


@PPODQNConfig.plan_function
def ppo_dqn(
    config: PPODQNConfig, *, exploration: Exploration | None = None, schedules: Mapping[str, Schedule] | None = None
) -> Stream[TrainResult]:
    """PPO and DQN train different agents' policies, from one stream of rollouts.

    The env's agents alternate between two policies, named `ppo` and `dqn`. A `Fork` sends PPO's rows straight to
    training, and DQN's rows to a replay buffer. Each policy's metrics begin with its name, as in `ppo/entropy`.

    Args:
        config: The settings.
        exploration: Your own `Exploration` for the DQN policy, in place of `EpsilonGreedy`.
        schedules: Optax schedules for numeric settings, by name. A schedule goes to `DQNLoss` if that has the setting,
            and otherwise to PPO.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: The env has fewer than two agents, or a setting or a schedule is invalid or would have no effect.
    """
    store = _make_store(config, exploration, schedules or {})
    workers, replay = config.make_workers(store), config.make_replay()
    collect = (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | SyncGather()
        | Fork(
            ppo=SelectPolicies("ppo") | ConcatBatches(rows=config.ppo_batch_rows) | TrainOneStep(store),
            dqn=SelectPolicies("dqn") | NStepReturns(n=config.n_step, gamma=config.gamma) | StoreToReplay(replay),
        )
    )
    train = (
        Replay(replay, batch_size=config.batch_size, updates_per_sample=config.updates_per_sample)
        | SyncGather()
        | TrainOneStep(store)
        | UpdatePriorities(replay)
        | UpdateTargetNetwork(store, every_updates=config.target_every_updates, tau=config.target_tau)
    )
    ratio = ReplayRatio(replay, rows_per_env_step=config.rows_per_env_step)
    both = Concurrently(collect=collect, train=train, schedule=ratio)
    return both | BroadcastWeights(store, workers) | config.make_evaluation(store)
