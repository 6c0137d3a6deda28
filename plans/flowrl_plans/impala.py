"""IMPALA (Espeholt et al., 2018)."""

from optax import GradientTransformation

from flowrl import (
    ActorCritic,
    AsyncGather,
    BroadcastWeights,
    ConcatBatches,
    IMPALALoss,
    Loss,
    MemoryConfig,
    Network,
    ParallelRollouts,
    Stream,
    TrainOneStep,
    TrainResult,
    option,
)


class IMPALAConfig(MemoryConfig):
    """The settings of `impala`."""

    num_workers: int = 2
    normalize_obs: bool = True
    normalize_rewards: bool = True
    learning_rate: float = 1e-3
    max_in_flight: int = option(2, "Open requests for each worker.", at_least=1)
    batch_rows: int | None = option(None, "Rows in each batch: whole fragments. By default, one.", at_least=1)
    gae_lambda: float = option(1.0, "Shortens V-trace's traces, as in GAE.", at_least=0, at_most=1)
    max_rho: float = option(1.0, "The limit of the probability ratio that weights each TD error.", above=0)
    max_c: float = option(1.0, "The limit of the probability ratio that carries later errors back.", above=0)
    value_weight: float = option(0.5, "The value loss's weight.", at_least=0)
    entropy_weight: float = option(0.001, "The entropy bonus's weight.", at_least=0)


def impala(
    config: IMPALAConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
) -> Stream[TrainResult]:
    """Actor-critic on stale experience, corrected by V-trace: one update on each batch as it arrives."""
    policy = config.make_policy(config.make_network(ActorCritic, network))
    workers = config.make_workers(policy)
    terms = ("gamma", "gae_lambda", "max_rho", "max_c", "value_weight", "entropy_weight")
    learner = config.make_learner(policy, config.make_loss(IMPALALoss, loss, *terms), optimizer)
    return (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | AsyncGather(max_in_flight=config.max_in_flight)
        | ConcatBatches(rows=config.batch_rows or config.fragment_rows)
        | TrainOneStep(learner)
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
