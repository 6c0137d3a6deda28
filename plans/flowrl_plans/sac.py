"""SAC (Haarnoja et al., 2018)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    Exploration,
    Loss,
    Network,
    QActorCritic,
    RandomAtFirst,
    SACActorLoss,
    SACCriticLoss,
    SequenceConfig,
    Stream,
    TrainResult,
    option,
)
from flowrl_plans.continuous import ContinuousConfig
from flowrl_plans.dqn import dqn_dataflow


class SACConfig(ContinuousConfig, SequenceConfig):
    """The settings of `sac`."""

    critics: int = option(
        2, "The number of critics in the built-in network. The lowest of their values is used.", at_least=1
    )
    temperature: float = option(1.0, "The initial weight of the entropy bonus.", above=0)
    temperature_rate: float = option(
        1e-3,
        "The most that the temperature's logarithm moves in one update. 0 keeps the temperature fixed.",
        at_least=0,
    )
    target_entropy: float | None = option(
        None,
        "The entropy that the temperature adapts to reach. By default, minus the number of action dimensions, or "
        "for Discrete actions half the entropy of a uniform choice.",
    )

    def check(self) -> None:
        super().check()
        if not self.temperature_rate:
            self.refuse_idle("target_entropy", because="temperature_rate is 0")


@SACConfig.plan_function
def sac(
    config: SACConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Soft actor-critic with a learned temperature, for Box or Discrete actions.

    This is SAC (Haarnoja et al., 2018), with a squashed Gaussian policy and twin critics. For Discrete actions, the
    expectations are exact sums over the allowed actions (Christodoulou, 2019). Each update trains the critics and then
    the actor. Actions are uniformly random for the first `warmup_rows` env steps.

    Unlike the paper, several envs step together, and `updates_per_sample` updates follow in one call. The temperature
    has no optimizer; `SACActorLoss` says how it adapts. With `n_step` above 1, the steps in between get no entropy
    bonus.

    With `memory`, the plan replays sequences, and the actor and the critics each have a memory of their own. Set
    `observe_previous` as well, so that they know which actions were taken.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `QActorCritic`. It needs an `actor`, a `critic` and `action_values`. If
            it is recurrent, set `burn_in`, so that the plan replays sequences.
        loss: Your own `Loss` for the critics, in place of `SACCriticLoss`.
        actor_loss: Your own `Loss` for the actor, in place of `SACActorLoss`. To share a temperature with the critics'
            loss, it needs an attribute `variables = {"temperature": ...}`, and a method `adapt(variables, metrics)`
            that returns the next variables. Without those, give the critics their own temperature, as in
            `loss=SACCriticLoss(temperature=0.2)`.
        optimizer: An Optax optimizer, in place of Adam. The critics and the actor each keep a state of their own.
        exploration: Your own `Exploration`, in place of `RandomAtFirst`.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
    network = config.make_network(QActorCritic, network, "critics")
    exploration = SACConfig.make_exploration(config, RandomAtFirst(env_steps=config.warmup_rows), exploration)
    policy = config.make_policy(network, exploration=exploration)
    loss = loss or SACCriticLoss(gamma=config.gamma, temperature=config.temperature)
    actor_loss = config.make_loss(SACActorLoss, actor_loss, "temperature", "temperature_rate", "target_entropy")
    learner = config.make_learner(policy, {"critic": loss, "actor": actor_loss}, optimizer, loss_schedules=schedules)
    return dqn_dataflow(config, learner).insert_after("NStepReturns", config.make_sequences())
