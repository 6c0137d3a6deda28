"""The built-in networks. Set their options with `functools.partial`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
from flax import nnx

from flowrl.errors import ConfigError
from flowrl.policies.distributions import Categorical, Gaussian
from flowrl.policies.network import Inputs, Outputs


class MLP(nnx.Module):
    """Linear layers of the given sizes, with an activation between them. It flattens each row first.

    Args:
        sizes: From the input's to the output's.
        rngs: For the weights, which are drawn with variance `gain**2 / inputs`.
        activation: Applied after every layer but the last.
        gain: For the hidden layers.
        output_gain: For the last layer.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        rngs: nnx.Rngs,
        *,
        activation: Callable[[jax.Array], jax.Array] = jax.nn.relu,
        gain: float = 1.0,
        output_gain: float = 1.0,
    ) -> None:
        gains = [gain] * (len(sizes) - 2) + [output_gain]
        self.layers = nnx.List(
            nnx.Linear(inputs, outputs, kernel_init=_scaled_uniform(scale), rngs=rngs)
            for (inputs, outputs), scale in zip(itertools.pairwise(sizes), gains, strict=True)
        )
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(x.shape[0], -1)
        for index, layer in enumerate(self.layers):
            x = layer(self.activation(x) if index else x)
        return x


class ActorCritic(nnx.Module):
    """Separate tanh networks for the policy and the value.

    The policy is categorical for Discrete actions. For a Box it is Gaussian, with one learned standard
    deviation for each dimension.
    """

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        rngs: nnx.Rngs,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
    ) -> None:
        sizes = (gym.spaces.flatdim(observation_space), *hidden_sizes)
        actions = gym.spaces.flatdim(action_space)
        self.actor = MLP((*sizes, actions), rngs, activation=jnp.tanh, gain=math.sqrt(2), output_gain=0.01)
        self.critic = MLP((*sizes, 1), rngs, activation=jnp.tanh, gain=math.sqrt(2))
        self.log_std = nnx.Param(jnp.zeros(actions)) if isinstance(action_space, gym.spaces.Box) else None

    def __call__(self, inputs: Inputs) -> Outputs:
        head = self.actor(inputs.obs)
        distribution = Categorical(head) if self.log_std is None else Gaussian(head, self.log_std[...])
        return Outputs(distribution=distribution, value=self.critic(inputs.obs)[:, 0])


class QNetwork(nnx.Module):
    """A ReLU network with a value for each Discrete action.

    With `dueling`, its last layer gives a state value and advantages: Q = V + A - mean(A) (Wang et al., 2016).
    """

    def __init__(
        self,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
        rngs: nnx.Rngs,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        dueling: bool = True,
    ) -> None:
        if not isinstance(action_space, gym.spaces.Discrete):
            raise ConfigError(f"Q-learning needs Discrete actions, but the env has {action_space}; try ppo or appo")
        outputs = int(action_space.n) + dueling
        self.mlp = MLP((gym.spaces.flatdim(observation_space), *hidden_sizes, outputs), rngs)
        self.dueling = dueling

    def __call__(self, inputs: Inputs) -> Outputs:
        head = self.mlp(inputs.obs)
        if not self.dueling:
            return Outputs(q=head)
        value, advantages = head[:, :1], head[:, 1:]
        return Outputs(q=value + advantages - advantages.mean(axis=-1, keepdims=True))


def _scaled_uniform(gain: float) -> Any:
    return jax.nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")
