"""The network of implicit Q-learning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from flax import nnx

from flowrl.envs.spaces import Space
from flowrl.policies.network import Inputs, Outputs
from flowrl.policies.networks.built_in import QActorCritic
from flowrl.policies.networks.layers import MLP
from flowrl.policies.networks.torso import TorsoOptions


class IQLNetwork(QActorCritic):
    """The `Network` of `iql`: a `QActorCritic` that also returns the state's `value`, [N].

    The value has layers of its own, on the critics' `Torso`.

    Args:
        observation_space: The space of the encoded observations, which flowrl passes.
        action_space: The env's action space, which must be Discrete or bounded Boxes.
        rngs: The random numbers for the initial weights.
        hidden_sizes: The hidden layers of the actor, of each critic and of the value.
        critics: The number of critics.
        **torso: The options `cnn`, `memory` and `memory_size` of `Torso`.

    Raises:
        ConfigError: The action space does not fit, or an option is out of range.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        rngs: nnx.Rngs,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        critics: int = 2,
        **torso: Unpack[TorsoOptions],
    ) -> None:
        super().__init__(observation_space, action_space, rngs, hidden_sizes=hidden_sizes, critics=critics, **torso)
        self.critic["value"] = MLP((self.critic["torso"].size, *hidden_sizes, 1), rngs)

    def __call__(self, inputs: Inputs) -> Outputs:
        outputs = super().__call__(inputs)
        return outputs._replace(value=self.critic["value"](outputs.features)[:, 0])
