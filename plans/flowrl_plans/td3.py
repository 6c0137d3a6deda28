"""TD3 (Fujimoto et al., 2018)."""

import functools

from optax import GradientTransformation

from flowrl import (
    BroadcastWeights,
    Concurrently,
    GaussianNoise,
    Learner,
    Loss,
    Network,
    NStepReturns,
    ParallelRollouts,
    PolicyStore,
    QActorCritic,
    Replay,
    ReplayRatio,
    StoreToReplay,
    Stream,
    SyncGather,
    TD3ActorLoss,
    TD3CriticLoss,
    TrainOneStep,
    TrainResult,
    UpdatePriorities,
    UpdateTargetNetwork,
    option,
)
from flowrl_plans.continuous import ContinuousConfig


class TD3Config(ContinuousConfig):
    """The settings of `td3`."""

    target_every_updates: int = 2
    critics: int = option(2, "The built-in network's critics. Targets take the lowest.", at_least=1)
    action_noise: float = option(0.1, "Exploration noise, as a share of half the range.", at_least=0, at_most=0.99)
    target_noise: float = option(0.2, "Noise on the target's action, in the same unit.", at_least=0)
    target_noise_clip: float = option(0.5, "Where that noise is cut off.", above=0)
    actor_every_updates: int = option(2, "Updates of the critics for each one of the actor.", at_least=1)

    def check(self) -> None:
        super().check()
        if not self.target_noise:
            self.refuse_idle("target_noise_clip", because="target_noise is 0")

    def make_td3_learner(
        self,
        network: Network | None,
        loss: Loss | None,
        actor_loss: Loss | None,
        optimizer: GradientTransformation | None,
    ) -> Learner | PolicyStore:
        """The learner, with a policy that acts at random during the warm-up, and with noise after it."""
        network = self.make_network(functools.partial(QActorCritic, deterministic=True), network, "critics")
        policy = self.make_policy(network, GaussianNoise(std=self.action_noise, random_env_steps=self.warmup_rows))
        critic_loss = self.make_loss(TD3CriticLoss, loss, "gamma", "target_noise", "target_noise_clip")
        losses = {"critic": critic_loss, "actor": self.make_loss(TD3ActorLoss, actor_loss)}
        return self.make_learner(policy, losses, optimizer, every_updates={"actor": self.actor_every_updates})


def td3(
    config: TD3Config,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
) -> Stream[TrainResult]:
    """Twin delayed DDPG: two critics, smoothed targets and a delayed actor, for Box actions.

    `loss` is the critics'.
    """
    learner = config.make_td3_learner(network, loss, actor_loss, optimizer)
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
        | TrainOneStep(learner)
        | UpdatePriorities(replay)
        | UpdateTargetNetwork(learner, every_updates=config.target_every_updates, tau=config.target_tau)
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
    ratio = ReplayRatio(replay, rows_per_env_step=config.rows_per_env_step)
    return Concurrently(collect=collect, train=train, schedule=ratio)
