"""A3C (Mnih et al., 2016)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    ApplyGradients,
    AsyncGather,
    BroadcastWeights,
    ComputeGradients,
    Exploration,
    Loss,
    Network,
    ParallelRollouts,
    PolicyGradientLoss,
    Stream,
    TrainResult,
)
from flowrl_plans.a2c import A2CConfig, make_advantages
from flowrl_plans.on_policy import make_actor_critic


class A3CConfig(A2CConfig):
    """The settings of `a3c`."""

    num_workers: int = 2

    def check(self) -> None:
        super().check()
        self.refuse_idle("bfloat16", because="the workers compute A3C's gradients, on their CPUs")


@A3CConfig.plan_function
def a3c(
    config: A3CConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Asynchronous advantage actor-critic: workers compute gradients, and one writer applies them."""
    policy = make_actor_critic(config, network, exploration)
    workers = config.make_workers(policy)
    loss = config.make_loss(PolicyGradientLoss, loss, "value_weight", "entropy_weight")
    learner = config.make_learner(policy, loss, optimizer, prepare=make_advantages(config), loss_schedules=schedules)
    return (
        ParallelRollouts(workers, fragment_length=config.fragment_length)
        | ComputeGradients(learner)
        | AsyncGather(max_in_flight=1)
        | ApplyGradients(learner)
        | BroadcastWeights(learner, workers)
        | config.make_evaluation(learner)
    )
