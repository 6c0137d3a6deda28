"""The env of the MAML example: a point that must reach a goal which it cannot see. Each goal is a task."""

from typing import Any

import gymnasium as gym
import numpy as np


class Reach(gym.Env[Any, Any]):
    observation_space, action_space = gym.spaces.Box(-2, 2, (2,)), gym.spaces.Box(-0.2, 0.2, (2,))
    goal = (1.0, 0.0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.position, self.steps = np.zeros(2, np.float32), 0
        return self.position, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position, self.steps = (self.position + action).clip(-2, 2), self.steps + 1
        return self.position, -float(np.linalg.norm(self.position - self.goal)), self.steps == 10, False, {}
