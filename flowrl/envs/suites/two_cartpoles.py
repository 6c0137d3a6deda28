"""The smallest useful multi-agent env."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from flowrl.envs.interfaces import Info
from flowrl.envs.spaces import Space
from flowrl.trees import Array

ID = "flowrl/TwoCartPoles-v1"
MAX_STEPS = 500


class TwoCartPoles:
    """A parallel env in which each agent has a CartPole-v1 of its own. An episode lasts until both have ended."""

    id = ID  # Checkpoints name an env by this, rather than by where its class lies.
    possible_agents = ("cart_0", "cart_1")

    def __init__(self) -> None:
        self._carts = {agent: CartPoleEnv() for agent in self.possible_agents}
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> Space:
        return self._carts[agent].observation_space

    def action_space(self, agent: str) -> Space:
        return self._carts[agent].action_space

    def reset(self, seed: int | None = None, options: object = None) -> tuple[dict[str, Array], Info]:
        self.agents, self._steps = list(self.possible_agents), 0
        seeds = [None, None] if seed is None else np.random.SeedSequence(seed).generate_state(2).tolist()
        return {agent: cart.reset(seed=seeds.pop())[0] for agent, cart in self._carts.items()}, {}

    def step(self, actions: Mapping[str, int]) -> tuple[Mapping[str, object], ...]:
        self._steps += 1
        steps = {agent: self._carts[agent].step(actions[agent]) for agent in self.agents}
        observations, rewards, fallen = ({agent: step[part] for agent, step in steps.items()} for part in range(3))
        out_of_time = self._steps >= MAX_STEPS
        self.agents = [agent for agent in steps if not (fallen[agent] or out_of_time)]
        return observations, rewards, fallen, dict.fromkeys(steps, out_of_time), {}

    def close(self) -> None:
        pass
