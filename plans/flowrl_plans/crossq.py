"""CrossQ (Bhatt et al., 2024)."""

import functools
from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import CrossQCriticLoss, Exploration, Loss, Network, QActorCritic, SACActorLoss, Stream, TrainResult, option
from flowrl_plans.dqn import dqn_dataflow
from flowrl_plans.sac_variants import SACVariantConfig, make_box_policy


class CrossQConfig(SACVariantConfig):
    """The settings of `crossq`."""

    target_every_updates: int = option(1, "Refused, since this plan has no target network.")
    target_tau: float = option(1.0, "Refused, since this plan has no target network.")
    actor_every_updates: int = option(3, "Updates of the critics for each one of the actor.", at_least=1)

    def check(self) -> None:
        super().check()
        self.refuse_idle("target_every_updates", "target_tau", because="crossq has no target network")

    def make_optimizer(self, *, every_updates: int = 1, momentum: float = 0.5) -> GradientTransformation:
        """Adam with this step size, decay and gradient clipping, and the paper's lower momentum."""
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

    `loss` is the critics'. A network of your own should normalize its critics, as with `BatchRenorm`.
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
