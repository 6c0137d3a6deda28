"""Your own Flax network and loss under APPO's wiring: `flowrl train own_network:plan`.

`appo(config, network=..., loss=...)` keeps APPO's stages and replaces its network and loss. The reports gain the loss's
metrics, `value_loss` and `drift`. Settings of the replaced parts, such as `--hidden-sizes` and `--clip`, are refused,
because they would have no effect.
"""

import functools
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
from flax import nnx

import flowrl
from flowrl_plans import APPOConfig, appo


class OwnConfig(APPOConfig):
    width: int = flowrl.option(64, "Units in each layer of the torso.", at_least=1)
    anchor_weight: float = flowrl.option(2.0, "The weight of the KL from the target network.", at_least=0)


class Residual(nnx.Module):
    """One residual torso under both heads, for flat observations and Discrete actions."""

    def __init__(self, observations: gym.Space[Any], actions: gym.Space[Any], rngs: nnx.Rngs, width: int) -> None:
        self.embed = nnx.Linear(gym.spaces.flatdim(observations), width, rngs=rngs)
        self.block = nnx.Sequential(nnx.LayerNorm(width, rngs=rngs), nnx.Linear(width, width, rngs=rngs), jnp.tanh)
        self.actor = nnx.Linear(width, gym.spaces.flatdim(actions), kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.critic = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, inputs: flowrl.Inputs) -> flowrl.Outputs:
        hidden = jnp.tanh(self.embed(inputs.obs))
        hidden += self.block(hidden)
        return flowrl.Outputs(distribution=flowrl.Categorical(self.actor(hidden)), value=self.critic(hidden)[:, 0])


def anchored_loss(model: Residual, batch: flowrl.Batch, context: flowrl.LossContext, config: OwnConfig) -> Any:
    """V-trace's policy gradient, with a KL penalty that holds the policy near the target network's."""
    values = flowrl.unroll(model, batch, slice(None)).value  # [T + 1, B], to bootstrap from.
    policy = flowrl.unroll(model, batch).distribution
    log_prob = policy.log_prob(batch.action)
    log_ratios = jax.lax.stop_gradient(log_prob - batch.log_prob)
    targets, advantages = flowrl.vtrace(batch, values, log_ratios, gamma=config.gamma, gae_lambda=0.95)
    value_loss = 0.5 * (values[:-1] - targets) ** 2
    drift = flowrl.unroll(context.target, batch).distribution.kl(policy)
    per_row = -log_prob * context.standardize(advantages, batch.valid) + value_loss + config.anchor_weight * drift
    return per_row, {"value_loss": value_loss, "drift": drift}, {}  # The learner masks the filler rows.


def plan(config: OwnConfig) -> flowrl.Stream[flowrl.TrainResult]:
    """APPO's wiring, with a residual network and an anchored V-trace loss."""
    network = functools.partial(Residual, width=config.width)
    return appo(config, network=network, loss=functools.partial(anchored_loss, config=config))
