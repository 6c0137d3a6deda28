"""The bit-flipping task (Andrychowicz et al., 2017): a small goal env whose reward is too sparse to find by chance."""

from __future__ import annotations

import gymnasium as gym
import numpy as np

from flowrl.errors import check_count
from flowrl.trees import Array, Tree

ID = "flowrl/BitFlip-v1"


class BitFlip(gym.Env[Tree, Tree]):
    """Each action flips one bit. Every step costs 1, but for the one that makes the bits equal the goal.

    That step ends the episode, with `is_success` in its info. Otherwise it is cut off after `bits` steps.
    """

    def __init__(self, bits: int = 15) -> None:
        self._size = check_count(ID, "bits", bits)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = gym.spaces.Dict({key: gym.spaces.MultiBinary(self._size) for key in keys})
        self.action_space = gym.spaces.Discrete(self._size)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[dict[str, Array], dict[str, bool]]:
        super().reset(seed=seed)
        self._steps = 0
        while True:
            self._bits, self._goal = self.np_random.integers(2, size=(2, self._size), dtype=np.int8)
            if (self._bits != self._goal).any():
                return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, Array], float, bool, bool, dict[str, bool]]:
        self._bits[action] ^= 1
        self._steps += 1
        reached = bool(self.compute_terminated(self._bits, self._goal, {}))
        return self._observe(), reached - 1.0, reached, self._steps >= self._size, {"is_success": reached}

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: object) -> Array:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: Array, desired_goal: Array, info: object) -> Array:
        return np.asarray(np.equal(achieved_goal, desired_goal).all(axis=-1))

    def _observe(self) -> dict[str, Array]:
        return {"observation": self._bits.copy(), "achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}


def register() -> None:
    """Adds the id to Gymnasium's registry."""
    if ID not in gym.registry:
        gym.register(ID, f"{__name__}:BitFlip")
