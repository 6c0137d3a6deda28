"""Ape-X DPG (Horgan et al., 2018)."""

from collections.abc import Mapping

from optax import GradientTransformation, Schedule

from flowrl import (
    Exploration,
    Loss,
    Network,
    Stream,
    TrainResult,
    option,
)
from flowrl_plans.apex import ShardedConfig, apex_dataflow
from flowrl_plans.ddpg import DDPGConfig
from flowrl_plans.td3 import make_td3_learner


class ApexDDPGConfig(DDPGConfig, ShardedConfig):
    """The settings of `apex-ddpg`."""

    num_workers: int = 2
    envs_per_worker: int = 8
    fragment_length: int = 32
    warmup_rows: int = 5_000
    batch_size: int = 256
    updates_per_sample: int = 8
    rows_per_env_step: float = 32.0
    n_step: int = 3
    priority_alpha: float = option(
        0.6, "Replay draws rows in proportion to their priority raised to this power.", above=0, at_most=1
    )
    target_tau: float = 0.01
    eval_every_updates: int = 500
    action_noise: float = 0.3


@ApexDDPGConfig.plan_function
def apex_ddpg(
    config: ApexDDPGConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    actor_loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    exploration: Exploration | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Ape-X with DDPG's learner: many noisy workers and a sharded prioritized buffer, for Box actions.

    This is Ape-X DPG (Horgan et al., 2018): the learner of `ddpg` in the stages of `apex`, with 3-step returns and
    noise of 0.3 on every worker. Unlike the paper, the target network follows smoothly, and the buffer overwrites its
    oldest rows whatever their priority. Set `critics=2, target_noise=0.2, actor_every_updates=2,
    target_every_updates=2` to train as TD3 does.

    Args:
        config: The settings.
        network: Your own `Network`, in place of a deterministic `QActorCritic`. It needs an `actor`, a `critic` and
            `action_values`.
        loss: Your own `Loss` for the critics, in place of `TD3CriticLoss`. It must output `td_error`.
        actor_loss: Your own `Loss` for the actor, in place of `TD3ActorLoss`.
        optimizer: An Optax optimizer, in place of Adam. The critics and the actor each keep a state of their own.
        exploration: Your own `Exploration`, in place of `GaussianNoise` and its random warm-up.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
    return apex_dataflow(config, make_td3_learner(config, network, loss, actor_loss, optimizer, exploration, schedules))
