"""A curriculum that lengthens a ledge on all workers as the agent masters it: `flowrl train curriculum:plan`.
The reports show the length as `episode_info/length`, and a resumed run goes on at the same length."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym

import flowrl
from flowrl_plans import PPOConfig, ppo


class Ledge(gym.Env[int, int]):  # At each step one action leads on, and the other falls off. The far end pays 1.
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)
    length = 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        self.position, self.goal = 0, self.length  # Read here, so that no episode changes half-way.
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        fell, self.position = action != self.position % 2, self.position + 1
        arrived = not fell and self.position == self.goal
        return self.position % 2, float(arrived), bool(fell or arrived), False, {"length": self.goal}


class CurriculumConfig(PPOConfig):
    env: str = f"{__name__}:Ledge"
    info_keys: tuple[str, ...] = ("length",)
    threshold: float = flowrl.option(0.8, "The mean return, over 50 episodes, past which the ledge doubles.")
    final_length: int = flowrl.option(64, "The longest ledge.", at_least=1)


class Curriculum(flowrl.Operator[flowrl.TrainResult, flowrl.TrainResult]):
    driver_only = True

    def __init__(self, workers: flowrl.RolloutWorkers, config: CurriculumConfig) -> None:
        self.workers, self.config = workers, config
        self.set_state({"length": Ledge.length, "returns": []})

    def process(self, result: flowrl.TrainResult) -> Iterator[flowrl.TrainResult]:
        # An episode that began before the last change says nothing about this length.
        new = [episode.total_reward for episode in result.episodes if episode.info["length"] == self.length]
        self.returns: list[float] = (self.returns + new)[-50:]
        if len(self.returns) == 50 and sum(self.returns) / 50 > self.config.threshold:
            self.set_state({"length": min(2 * self.length, self.config.final_length), "returns": []})
            self.workers.set_env_params(length=self.length)  # The workers save this with their own state.
        yield result

    def get_state(self) -> dict[str, Any]:
        return {"length": self.length, "returns": self.returns}

    def set_state(self, state: dict[str, Any]) -> None:
        self.length, self.returns = state["length"], state["returns"]


def plan(config: CurriculumConfig) -> flowrl.Stream[flowrl.TrainResult]:
    base = ppo(config)
    return base | Curriculum(base.resources["workers"], config)
