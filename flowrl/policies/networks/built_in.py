"""The built-in networks. Set their options with `functools.partial`. Each also takes those of `Torso`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Unpack

import gymnasium as gym
import jax
import jax.numpy as jnp
from flax import nnx

from flowrl.envs.multi_agent import STATE_KEY
from flowrl.envs.spaces import Space
from flowrl.errors import check_count
from flowrl.limits import MAX_LAYERS, MAX_UNITS
from flowrl.policies.distributions import Categorical, Deterministic, Distribution, SquashedGaussian
from flowrl.policies.encoding.actions import ActionDecoder, require_bounded, require_discrete
from flowrl.policies.network import Inputs, Outputs
from flowrl.policies.networks.action_head import ActionHead
from flowrl.policies.networks.layers import MLP, RELU_GAIN
from flowrl.policies.networks.stateful_layers import BatchRenorm, NoisyLinear
from flowrl.policies.networks.torso import Torso, TorsoOptions
from flowrl.trees import Tree
from flowrl.visibility import internal_attributes


@internal_attributes("takes_timelines", "torso")
class _OnOneTorso(nnx.Module):
    takes_timelines = True
    torso: Torso

    def initial_state(self) -> Tree:
        """Returns one row's recurrent state at the start of an episode, or None without memory."""
        return self.torso.initial_state()


class ActorCritic(_OnOneTorso):
    """The `Network` of the policy gradients: one `Torso`, then separate tanh layers for the policy and the value.

    It fits any action space, and returns `distribution` and `value`. If the observations have the key `global_state`,
    only the value's layers see that part, which makes them a centralized critic. To set the options below, pass a
    `functools.partial` of this class as the network.

    Args:
        observation_space: The space of the encoded observations, which flowrl passes.
        action_space: The env's action space.
        rngs: The random numbers for the initial weights.
        hidden_sizes: The hidden layers of the policy, and likewise of the value.
        initial_std: The initial deviation of Box actions, as a share of half their range.
        **torso: The options `cnn`, `memory` and `memory_size` of `Torso`.

    Raises:
        ConfigError: An option is out of range, or would have no effect with these spaces.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        rngs: nnx.Rngs,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        initial_std: float = 1.0,
        **torso: Unpack[TorsoOptions],
    ) -> None:
        self.state_torso = None
        if isinstance(observation_space, gym.spaces.Dict) and STATE_KEY in observation_space.spaces:
            parts = dict(observation_space.spaces)
            self.state_torso = nnx.data(Torso(parts.pop(STATE_KEY), rngs))
            observation_space = gym.spaces.Dict(parts)
        self.torso = Torso(observation_space, rngs, **torso)
        self.head = ActionHead(action_space, initial_std=initial_std)
        sizes = (self.torso.size, *hidden_sizes)
        self.actor = MLP((*sizes, self.head.size), rngs, activation=jnp.tanh, gain=RELU_GAIN, output_gain=0.01)
        sizes = (self.torso.size + (0 if self.state_torso is None else self.state_torso.size), *hidden_sizes)
        self.critic = MLP((*sizes, 1), rngs, activation=jnp.tanh, gain=RELU_GAIN)

    def __call__(self, inputs: Inputs) -> Outputs:
        obs = inputs.obs if self.state_torso is None else {k: v for k, v in inputs.obs.items() if k != STATE_KEY}
        features, state = self.torso(obs, inputs.state)
        distribution = self.head(self.actor(features))
        if self.state_torso is not None:
            features = jnp.concatenate([features, self.state_torso(inputs.obs[STATE_KEY])[0]], axis=-1)
        return Outputs(distribution=distribution, value=self.critic(features)[:, 0], state=state)


class QNetwork(_OnOneTorso):
    """The `Network` of the Q-learning plans: a `Torso`, then ReLU layers that return `q`, [N, actions].

    Args:
        observation_space: The space of the encoded observations, which flowrl passes.
        action_space: The env's action space, which must be Discrete.
        rngs: The random numbers for the initial weights.
        hidden_sizes: The hidden layers after the torso.
        dueling: Whether the last layer gives a state value and advantages, with `Q = V + A - mean(A)` (Wang et al.,
            2016).
        quantiles: If given, the network also returns this many `quantiles` of each action's return, and `q` is their
            mean (Dabney et al., 2018).
        noisy: Whether the layers after the torso are `NoisyLinear` (Fortunato et al., 2018). All the quantiles of an
            action share one draw of noise, because separate draws would cancel in their mean.
        layer_norm: Whether each hidden layer, also in a CNN, is normalized before its activation.
        **torso: The options `cnn`, `memory` and `memory_size` of `Torso`.

    Raises:
        ConfigError: The actions are not Discrete, or an option is out of range.
    """

    _quantiles: int | None = None

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        rngs: nnx.Rngs,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        dueling: bool = True,
        quantiles: int | None = None,
        noisy: bool = False,
        layer_norm: bool = False,
        **torso: Unpack[TorsoOptions],
    ) -> None:
        require_discrete(action_space)
        self.torso = Torso(observation_space, rngs, layer_norm=layer_norm, **torso)
        if quantiles is not None:
            quantiles = check_count("the network", "quantiles", quantiles, maximum=MAX_UNITS)
        outputs = (gym.spaces.flatdim(action_space) + dueling) * (quantiles or 1)
        sizes, norm = (self.torso.size, *hidden_sizes, outputs), nnx.LayerNorm if layer_norm else None
        if noisy:  # The actions start level. If one led by more than the noise, the others would never be tried.
            layer = functools.partial(NoisyLinear, bias_init=nnx.initializers.zeros)
            self.mlp = MLP(sizes, rngs, layer=layer, norm=norm, output_gain=0.01)
        else:
            self.mlp = MLP(sizes, rngs, norm=norm)
        if noisy and quantiles:  # Separate draws would cancel in Q, and leave too little noise to explore by.
            self.mlp.layers[-1].share_noise(quantiles)
        self.dueling, self._quantiles = dueling, quantiles

    def __call__(self, inputs: Inputs) -> Outputs:
        features, state = self.torso(inputs.obs, inputs.state)
        q = self.mlp(features)
        if self._quantiles is not None:
            q = q.reshape(len(q), -1, self._quantiles)
        if self.dueling:
            q = q[:, :1] + q[:, 1:] - q[:, 1:].mean(axis=1, keepdims=True)
        if self._quantiles is None:
            return Outputs(q=q, state=state)
        return Outputs(q=q.mean(axis=-1), quantiles=q, state=state)


@internal_attributes("takes_timelines")
class QActorCritic(nnx.Module):
    """The `Network` of the off-policy actor-critics: an `actor` and a `critic`, each a `Torso` and ReLU layers.

    It returns `distribution` and `features`. The distribution is a squashed Gaussian for bounded Boxes, and is
    categorical for a Discrete. All the critics share one torso, and the actor has another.

    Args:
        observation_space: The space of the encoded observations, which flowrl passes.
        action_space: The env's action space.
        rngs: The random numbers for the initial weights.
        hidden_sizes: The hidden layers of the actor and of each critic.
        critics: The number of critics, each of which estimates an action's value.
        deterministic: For Boxes, whether the policy is a single action instead of a Gaussian.
        quantiles: For Boxes, how many values each critic gives for an action.
        critic_hidden_sizes: The hidden layers of each critic, if they differ from the actor's.
        batch_renorm: Whether every layer after a torso has a `BatchRenorm` before it.
        **torso: The options `cnn`, `memory` and `memory_size` of `Torso`.

    Raises:
        ConfigError: The actions are neither bounded Boxes nor, where allowed, a Discrete, or an option is out of range.
    """

    takes_timelines = True

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        rngs: nnx.Rngs,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        critics: int = 2,
        deterministic: bool = False,
        quantiles: int = 1,
        critic_hidden_sizes: Sequence[int] | None = None,
        batch_renorm: bool = False,
        **torso: Unpack[TorsoOptions],
    ) -> None:
        quantiles = check_count("the network", "quantiles", quantiles, maximum=MAX_UNITS)
        require_bounded(action_space, or_discrete=not deterministic and quantiles == 1)
        decoder = ActionDecoder(action_space)
        choices, entries = decoder.mask_size, decoder.continuous
        self.discrete, self.deterministic = choices > 0, deterministic
        self.actor: Any = nnx.Dict(torso=Torso(observation_space, rngs, **torso))
        self.critic: Any = nnx.Dict(torso=Torso(observation_space, rngs, **torso))
        size = self.actor["torso"].size
        outputs = choices or (entries if deterministic else 2 * entries)
        norm = BatchRenorm if batch_renorm else None
        self.actor["mlp"] = MLP((size, *hidden_sizes, outputs), rngs, output_gain=0.01, input_norm=norm)
        hidden_sizes = hidden_sizes if critic_hidden_sizes is None else critic_hidden_sizes
        sizes = (size + entries, *hidden_sizes, choices or quantiles)
        critics = check_count("the network", "critics", critics, maximum=MAX_LAYERS)
        self.critic["mlps"] = nnx.List(MLP(sizes, rngs, input_norm=norm) for _ in range(critics))

    def initial_state(self) -> Tree:
        """Returns one row's first recurrent state, with the keys `actor` and `critic`, or None without memory."""
        state = self.actor["torso"].initial_state()
        return None if state is None else {"actor": state, "critic": state}

    def __call__(self, inputs: Inputs) -> Outputs:
        before = inputs.state or {"actor": None, "critic": None}
        seen, actor_state = self.actor["torso"](inputs.obs, before["actor"])
        features, critic_state = self.critic["torso"](inputs.obs, before["critic"])
        state = None if inputs.state is None else {"actor": actor_state, "critic": critic_state}
        return Outputs(distribution=self._distribution(self.actor["mlp"](seen)), features=features, state=state)

    def action_values(self, features: jax.Array, action: jax.Array | None) -> jax.Array:
        """Values actions with each critic. In a loss, call `flowrl.action_values` instead.

        Args:
            features: [N, size], the `features` of this network's outputs.
            action: [N, length], between -1 and 1, or None for Discrete actions.

        Returns:
            [N, critics * quantiles], critic by critic, or for Discrete actions [N, critics, actions].
        """
        if action is None:
            return jnp.stack([mlp(features) for mlp in self.critic["mlps"]], axis=1)
        joined = jnp.concatenate([features, action], axis=-1)
        return jnp.concatenate([mlp(joined) for mlp in self.critic["mlps"]], axis=1)

    def _distribution(self, outputs: jax.Array) -> Distribution:
        if self.discrete:
            return Categorical(outputs)
        return Deterministic(jnp.tanh(outputs)) if self.deterministic else SquashedGaussian(*jnp.split(outputs, 2, -1))
