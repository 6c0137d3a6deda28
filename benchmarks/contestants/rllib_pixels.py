"""Gives RLlib the Atari env and the network that flowrl has. Frames stay bytes until they reach the network."""

from __future__ import annotations

from typing import Any

from atari import game_options
from ray.rllib.core.learner.utils import make_target_network
from ray.rllib.core.rl_module.apis import TARGET_NETWORK_ACTION_DIST_INPUTS, TargetNetworkAPI, ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn


def make_games(config: Any) -> Any:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(num_envs=config["num_envs"], **game_options(config["id"]))


class NatureModule(TorchRLModule, ValueFunctionAPI, TargetNetworkAPI):
    def setup(self) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs, side, stride in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
            layers += nn.Conv2d(inputs, outputs, side, stride), nn.ReLU()
        self.torso = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU())
        self.policy, self.value = nn.Linear(512, int(self.action_space.n)), nn.Linear(512, 1)

    def _forward(self, batch: Any, **_: Any) -> dict[str, Any]:
        return {"action_dist_inputs": self.policy(self.torso(batch["obs"] / 255))}

    def _forward_train(self, batch: Any, **_: Any) -> dict[str, Any]:
        features = self.torso(batch["obs"] / 255)
        return {"action_dist_inputs": self.policy(features), "embeddings": features}

    def compute_values(self, batch: Any, embeddings: Any = None) -> Any:
        return self.value(self.torso(batch["obs"] / 255) if embeddings is None else embeddings)[:, 0]

    def make_target_networks(self) -> None:
        self._old_torso, self._old_policy = make_target_network(self.torso), make_target_network(self.policy)

    def get_target_network_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.torso, self._old_torso), (self.policy, self._old_policy)]

    def forward_target(self, batch: Any) -> dict[str, Any]:
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: self._old_policy(self._old_torso(batch["obs"] / 255))}

    def get_state(self, *arguments: Any, inference_only: bool = False, **options: Any) -> dict[str, Any]:
        """Runners are not sent the target network."""
        state = super().get_state(*arguments, **options)
        return {name: value for name, value in state.items() if not (inference_only and name.startswith("_old_"))}
