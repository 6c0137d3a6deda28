"""Deterministic policy gradients: DDPG (Lillicrap et al., 2016) and TD3 (Fujimoto et al., 2018)."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.scheduled import is_off
from flowrl.losses.td import DISCOUNTED_BEFORE, bootstrap, critics_loss
from flowrl.policies.network import Module, action_values, unroll
from flowrl.visibility import internal


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3CriticLoss:
    """The critics' `Loss` in TD3 (Fujimoto et al., 2018), and with one critic and no noise, in DDPG.

    Each critic is fitted to `reward + discount * Q`, where Q is the lowest of the target critics' values for the target
    actor's action plus noise. Each row's loss is half the squared error, summed over the critics, times any
    `importance_weight`. The metrics are `q` and `td_error_abs`, and the output is the first critic's `td_error`,
    [T, B].

    Args:
        gamma: The discount. It applies only to batches without the field `discount`, which `NStepReturns` adds.
        target_noise: The standard deviation of the noise, as a share of half the action's range.
        target_noise_clip: The largest size of the noise, in the same unit.
    """

    gamma: float = 0.99
    target_noise: float = 0.2
    target_noise_clip: float = 0.5

    @property
    @internal
    def fixed_settings(self) -> dict[str, str]:
        return DISCOUNTED_BEFORE | ({} if self.target_noise else {"target_noise_clip": "target_noise is 0"})

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        later = unroll(context.target, batch, slice(1, None))
        action = later.distribution.mode()
        if not is_off(self.target_noise):
            noise = self.target_noise * context.normal(action.shape)
            action = jnp.clip(action + jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip), -1, 1)
        targets = bootstrap(batch, action_values(context.target, later, action).min(axis=-1), self.gamma)
        now = unroll(model, batch, training=True)
        return critics_loss(batch, action_values(model, now, batch.action, training=True), targets)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3ActorLoss:
    """The actor's `Loss` in TD3 and DDPG, which is minus the first critic's value of the actor's action.

    Train only the network's `actor` with this loss, because it would also raise the critic's values.
    """

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        outputs = unroll(model, batch, training=True)
        return -action_values(model, outputs, outputs.distribution.mode(), training=False)[..., 0], {}, {}
