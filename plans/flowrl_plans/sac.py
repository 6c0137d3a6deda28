"""SAC (Haarnoja et al., 2018)."""

from optax import GradientTransformation

from flowrl import (
    BroadcastWeights,
    Concurrently,
    Loss,
    Network,
    NStepReturns,
    ParallelRollouts,
    QActorCritic,
    RandomAtFirst,
    Replay,
    ReplayRatio,
    SACActorLoss,
    SACCriticLoss,
    SequenceConfig,
    StoreToReplay,
    Stream,
    SyncGather,
    TrainOneStep,
    TrainResult,
    UpdatePriorities,
    UpdateTargetNetwork,
    option,
)
from flowrl_plans.continuous import ContinuousConfig


class SACConfig(ContinuousConfig, SequenceConfig):
    """The settings of `sac`."""

    critics: int = option(2, "The built-in network's critics. The lowest counts.", at_least=1)
    temperature: float = option(1.0, "The entropy bonus's first weight.", above=0)
    temperature_rate: float = option(1e-3, "How fast its logarithm adapts in each update. 0 fixes it.", at_least=0)
    target_entropy: float | None = option(
        None, "What it adapts to. By default minus the action's length, or half a uniform choice's entropy."
    )

    def check(self) -> None:
        super().check()
        if not self.temperature_rate:
            self.refuse_idle("target_entropy", because="temperature_rate is 0")


def sac(
    config: SACConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
) -> Stream[TrainResult]:
    """Soft actor-critic with a learned temperature, for Box or Discrete actions.

    `loss` is the critics'.
    """
    network = config.make_network(QActorCritic, network, "critics")
    policy = config.make_policy(network, RandomAtFirst(env_steps=config.warmup_rows))
    workers, replay = config.make_workers(policy), config.make_replay()
    loss = loss or SACCriticLoss(gamma=config.gamma, temperature=config.temperature)
    actor_loss = config.make_loss(SACActorLoss, actor_loss, "temperature", "temperature_rate", "target_entropy")
    learner = config.make_learner(policy, {"critic": loss, "actor": actor_loss}, optimizer)
    collect = (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | NStepReturns(n=config.n_step, gamma=config.gamma)
        | config.make_sequences()
        | SyncGather()
        | StoreToReplay(replay)
    )
    train = (
        Replay(replay, batch_size=config.batch_size, updates_per_sample=config.updates_per_sample)
        | SyncGather()
        | TrainOneStep(learner)
        | UpdatePriorities(replay)
        | UpdateTargetNetwork(learner, every_updates=config.target_every_updates, tau=config.target_tau)
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
    ratio = ReplayRatio(replay, rows_per_env_step=config.rows_per_env_step)
    return Concurrently(collect=collect, train=train, schedule=ratio)
