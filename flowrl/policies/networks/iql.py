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
    """A `QActorCritic` that also returns the state's `value`, from layers of its own on the critics' `Torso`."""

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
