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
    """Asynchronous advantage actor-critic: workers compute gradients, and one writer applies them.

    This is A3C (Mnih et al., 2016), with the loss of `a2c`. Each worker computes the gradient of its own fragment, and
    only gradients reach the driver. With several devices the weights are replicated, but the workers still compute the
    gradients.

    Unlike the paper's lock-free threads, one learner applies the gradients in turn, so none is lost. A worker steps
    several envs, the optimizer is Adam, and observations and rewards are normalized by default.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `ActorCritic`.
        loss: Your own `Loss`, in place of `PolicyGradientLoss`. Its batch has the fields `advantage` and
            `value_target`.
        optimizer: An Optax optimizer, in place of Adam.
        exploration: Your own `Exploration`, in place of sampling from the policy. It must be `on_policy`.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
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
