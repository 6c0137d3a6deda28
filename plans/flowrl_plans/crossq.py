"""CrossQ (Bhatt et al., 2024)."""

import functools
from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import CrossQCriticLoss, Exploration, Loss, Network, QActorCritic, SACActorLoss, Stream, TrainResult, option
from flowrl_plans.dqn import dqn_dataflow
from flowrl_plans.sac_variants import SACVariantConfig, make_box_policy


class CrossQConfig(SACVariantConfig):
    """The settings of `crossq`."""

    target_every_updates: int = option(1, "Leave this unset, because crossq has no target network.")
    target_tau: float = option(1.0, "Leave this unset, because crossq has no target network.")
    actor_every_updates: int = option(
        3, "The number of updates of the critics for each update of the actor.", at_least=1
    )

    def check(self) -> None:
        super().check()
        self.refuse_idle("target_every_updates", "target_tau", because="crossq has no target network")

    def make_optimizer(self, *, every_updates: int = 1, momentum: float = 0.5) -> GradientTransformation:
        """Adam with this learning rate, decay and gradient clipping, and the paper's lower momentum."""
        return super().make_optimizer(every_updates=every_updates, momentum=momentum)


@CrossQConfig.plan_function
def crossq(
    config: CrossQConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """CrossQ: SAC with batch renormalization in place of target networks, for Box actions.

    This is CrossQ (Bhatt et al., 2024): `sac` without the stage `UpdateTargetNetwork`. The actor and the critics have
    `BatchRenorm` before each layer. The current and the next rows pass through the critics as one batch, so that both
    are normalized by the same statistics.

    As in the paper, the actor learns on every third update, and Adam's first moment decays by 0.5. The default critics
    have the actor's size; the preset `crossq-mujoco` has the paper's two layers of 2,048.

    Args:
        config: The settings.
        network: Your own `Network`, in place of `QActorCritic`. Its critics need layers such as `BatchRenorm`, because
            nothing else keeps them stable.
        loss: Your own `Loss` for the critics, in place of `CrossQCriticLoss`.
        actor_loss: Your own `Loss` for the actor, in place of `SACActorLoss`.
        optimizer: An Optax optimizer, in place of Adam. The critics and the actor each keep a state of their own.
        exploration: Your own `Exploration`, in place of `RandomAtFirst`.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
    policy = make_box_policy(config, functools.partial(QActorCritic, batch_renorm=True), network, exploration)
    losses = {
        "critic": loss or CrossQCriticLoss(gamma=config.gamma, temperature=config.temperature),
        "actor": config.make_loss(SACActorLoss, actor_loss, "temperature", "temperature_rate", "target_entropy"),
    }
    delay = {"actor": config.actor_every_updates}
    learner = config.make_learner(policy, losses, optimizer, every_updates=delay, loss_schedules=schedules)
    plan = dqn_dataflow(config, learner).remove("UpdateTargetNetwork")
    return plan.insert_after("NStepReturns", config.make_sequences())
