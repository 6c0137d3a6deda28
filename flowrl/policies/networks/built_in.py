"""The built-in networks. Set their options with `functools.partial`. Each also takes those of `Torso`."""

from __future__ import annotations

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
        return self.torso.initial_state()


class ActorCritic(_OnOneTorso):
    """Separate tanh layers for the policy and the value, on one `Torso`. It fits any action space.

    If the observations have the key `global_state`, only the value sees that: it is a centralized critic.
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
    """ReLU layers on a `Torso`, with a value for each Discrete action.

    With `dueling`, its last layer gives a state value and advantages: Q = V + A - mean(A) (Wang et al., 2016).
    With `quantiles`, it gives that many for each action, and Q is their mean (Dabney et al., 2018). With `noisy`,
    the layers after the torso are `NoisyLinear` (Fortunato et al., 2018).
    With `layer_norm`, each hidden layer is normalized before its activation, and so are a CNN's.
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
        layer, norm = NoisyLinear if noisy else nnx.Linear, nnx.LayerNorm if layer_norm else None
        self.mlp = MLP((self.torso.size, *hidden_sizes, outputs), rngs, layer=layer, norm=norm)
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
    """An `actor`, and a `critic` that values actions, each with a `Torso` of its own and ReLU layers.

    The policy is a squashed Gaussian for bounded Boxes, and categorical for a Discrete.

    Args:
        observation_space: As a network gets it.
        action_space: The env's.
        rngs: For the weights.
        hidden_sizes: Of the actor and of each critic.
        critics: How many estimates of an action's value there are.
        deterministic: Makes the policy a single action, for Boxes.
        quantiles: How many values each critic gives for an action, for Boxes.
        critic_hidden_sizes: Of each critic, if they differ from the actor's.
        batch_renorm: Puts `BatchRenorm` before every layer that follows a torso.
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
        state = self.actor["torso"].initial_state()
        return None if state is None else {"actor": state, "critic": state}

    def __call__(self, inputs: Inputs) -> Outputs:
        before = inputs.state or {"actor": None, "critic": None}
        seen, actor_state = self.actor["torso"](inputs.obs, before["actor"])
        features, critic_state = self.critic["torso"](inputs.obs, before["critic"])
        state = None if inputs.state is None else {"actor": actor_state, "critic": critic_state}
        return Outputs(distribution=self._distribution(self.actor["mlp"](seen)), features=features, state=state)

    def action_values(self, features: jax.Array, action: jax.Array | None) -> jax.Array:
        """[N, critics * quantiles], critic by critic, or with no action, as for a Discrete, [N, critics, actions]."""
        if action is None:
            return jnp.stack([mlp(features) for mlp in self.critic["mlps"]], axis=1)
        joined = jnp.concatenate([features, action], axis=-1)
        return jnp.concatenate([mlp(joined) for mlp in self.critic["mlps"]], axis=1)

    def _distribution(self, outputs: jax.Array) -> Distribution:
        if self.discrete:
            return Categorical(outputs)
        return Deterministic(jnp.tanh(outputs)) if self.deterministic else SquashedGaussian(*jnp.split(outputs, 2, -1))
