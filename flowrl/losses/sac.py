"""Soft actor-critic (Haarnoja et al., 2018), also for Discrete actions (Christodoulou, 2019)."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.context import LossContext, LossResult
from flowrl.losses.scheduled import is_off
from flowrl.losses.td import DISCOUNTED_BEFORE, bootstrap, critics_loss
from flowrl.policies.distributions import MASKED_LOGIT, Categorical, Distribution, pick
from flowrl.policies.network import Module, Outputs, action_values, unroll, unroll_both
from flowrl.policies.weights import Params
from flowrl.trees import Tree
from flowrl.visibility import internal

TEMPERATURE_RANGE = (1e-6, 1e6)
DISCRETE_ENTROPY_SHARE = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACCriticLoss:
    """The critics' `Loss` in SAC (Haarnoja et al., 2018), for Box or Discrete actions.

    Each critic is fitted to `reward + discount * (the lowest target critic's value - temperature * log p)` of the
    policy's next action. Each row's loss is half the squared error, summed over the critics, times any
    `importance_weight`. The metrics are `q` and `td_error_abs`, and the output is the first critic's `td_error`,
    [T, B].

    Args:
        gamma: The discount. It applies only to batches without the field `discount`, which `NStepReturns` adds.
        temperature: The weight of the entropy bonus, unless a `SACActorLoss` in the same learner supplies one.
    """

    gamma: float = 0.99
    temperature: float = 1.0

    @property
    @internal
    def fixed_settings(self) -> dict[str, str]:
        return DISCOUNTED_BEFORE

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        now, later = unroll_both(model, batch, training=True)
        target = unroll(context.target, batch, slice(1, None))
        value, entropy = _value_and_entropy(later.distribution, context.target, target, context)
        targets = bootstrap(batch, value + context.variables.get("temperature", self.temperature) * entropy, self.gamma)
        if isinstance(now.distribution, Categorical):
            return critics_loss(batch, pick(action_values(model, now, training=True), batch.action[..., None]), targets)
        return critics_loss(batch, action_values(model, now, batch.action, training=True), targets)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACActorLoss:
    """The actor's `Loss` in SAC (Haarnoja et al., 2018), which also adapts the temperature.

    Each row's loss is `temperature * log p - the lowest critic's value` of the actor's own action. Train only the
    network's `actor` with this loss. The metrics are `entropy`, `target_entropy` and `temperature`.

    Unlike the paper's, the temperature has no optimizer. After each update, its logarithm moves by `temperature_rate`
    times the entropy's shortfall from the target, with the shortfall cut off at -1 and 1. Entropy is measured on
    actions between -1 and 1, so the target does not depend on the env's units.

    Args:
        temperature: The initial weight of the entropy bonus.
        temperature_rate: The most that the temperature's logarithm moves in one update. 0 keeps it fixed.
        target_entropy: The entropy that the temperature adapts to reach. By default it is minus the number of action
            dimensions.
            For Discrete actions it is half the entropy of a uniform choice among the allowed actions, because the 98%
            of Christodoulou (2019) keeps the policy almost uniform.
        mean_of_critics: Whether the critics' mean takes the place of their lowest value, as in TQC.
    """

    temperature: float = 1.0
    temperature_rate: float = 1e-3
    target_entropy: float | None = None
    mean_of_critics: bool = False

    @property
    def variables(self) -> dict[str, float]:
        """The initial `temperature`, by name."""
        return {"temperature": self.temperature}  # A fixed one too, because the critics' loss reads it.

    @property
    @internal
    def fixed_settings(self) -> dict[str, str]:
        if self.temperature_rate:
            return {"temperature": "it adapts to target_entropy; set temperature_rate to 0"}
        return {"target_entropy": "temperature_rate is 0"}

    def adapt(self, variables: Params, metrics: Params) -> dict[str, Tree]:
        """Returns the next `temperature`, by name, from the current `variables` and the last update's `metrics`."""
        if is_off(self.temperature_rate):  # Not a checkpoint's, so that a resumed run can be given another.
            return self.variables
        change = self.temperature_rate * jnp.clip(metrics["target_entropy"] - metrics["entropy"], -1, 1)
        return {"temperature": jnp.clip(variables["temperature"] * jnp.exp(change), *TEMPERATURE_RANGE)}

    def __call__(self, model: Module, batch: Batch, context: LossContext) -> LossResult:
        outputs = unroll(model, batch, training=True)
        combine = jnp.mean if self.mean_of_critics else jnp.min
        value, entropy = _value_and_entropy(outputs.distribution, model, outputs, context, combine)
        temperature = jnp.asarray(context.variables.get("temperature", self.temperature))
        wanted = self._target_entropy(outputs.distribution)
        return (
            -value - temperature * entropy,
            {"entropy": entropy, "target_entropy": wanted, "temperature": temperature},
            {},
        )

    def _target_entropy(self, distribution: Distribution) -> jax.Array:
        if self.target_entropy is not None:
            return jnp.asarray(self.target_entropy)
        if not isinstance(distribution, Categorical):
            return jnp.asarray(-distribution.mode().shape[-1])
        return DISCRETE_ENTROPY_SHARE * jnp.log(jnp.maximum((distribution.logits > MASKED_LOGIT).sum(axis=-1), 1))


def _value_and_entropy(
    distribution: Distribution,
    critics: Module,
    outputs: Outputs,
    context: LossContext,
    combine: Callable[[jax.Array, int], jax.Array] = jnp.min,
) -> tuple[jax.Array, jax.Array]:
    """The critics' combined value under a policy, and its entropy: exactly for choices, and else from one draw."""
    if isinstance(distribution, Categorical):
        values = combine(action_values(critics, outputs, training=False), -2)
        return (jax.nn.softmax(distribution.logits) * values).sum(axis=-1), distribution.entropy()
    action, log_prob = distribution.from_normal(context.normal(distribution.mode().shape))
    return combine(action_values(critics, outputs, action, training=False), -1), -log_prob
