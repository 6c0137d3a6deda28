"""A2C: the synchronous form of A3C (Mnih et al., 2016)."""

from optax import GradientTransformation

from flowrl import (
    GAE,
    ActorCritic,
    BroadcastWeights,
    ConcatBatches,
    Loss,
    MemoryConfig,
    Network,
    ParallelRollouts,
    PolicyGradientLoss,
    Stream,
    SyncGather,
    TrainOneStep,
    TrainResult,
    option,
)


class A2CConfig(MemoryConfig):
    """The settings of `a2c`."""

    fragment_length: int = 16
    normalize_obs: bool = True
    normalize_rewards: bool = True
    learning_rate: float = 1e-3
    gae_lambda: float = option(0.95, "GAE's trade of bias for variance. 1 gives plain returns.", at_least=0, at_most=1)
    standardize_advantages: bool = option(False, "Bring each batch's advantages to mean 0 and deviation 1.")
    value_weight: float = option(0.5, "The value loss's weight.", at_least=0)
    entropy_weight: float = option(0.0, "The entropy bonus's weight.", at_least=0)

    def make_advantages(self) -> GAE:
        return GAE(gamma=self.gamma, gae_lambda=self.gae_lambda, standardize=self.standardize_advantages)


def a2c(
    config: A2CConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
) -> Stream[TrainResult]:
    """Advantage actor-critic: one update on each round of all workers.

    A loss of your own finds `advantage` and `value_target` in its batch.
    """
    policy = config.make_policy(config.make_network(ActorCritic, network))
    workers = config.make_workers(policy)
    loss = config.make_loss(PolicyGradientLoss, loss, "value_weight", "entropy_weight")
    learner = config.make_learner(policy, loss, optimizer, prepare=config.make_advantages())
    return (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | SyncGather()
        | ConcatBatches(rows=config.round_rows)
        | TrainOneStep(learner)
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
