"""Plays an env of many agents with random actions, and collects its faults. Nothing here may load JAX or Ray."""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from flowrl.envs.check.single_agent import EnvCheck, _random_action
from flowrl.envs.factory import EnvFactory, Spaces
from flowrl.envs.layout import Layout
from flowrl.envs.masks import Choices, InfoMasks
from flowrl.envs.multi_agent import Agent, AgentStep, MultiAgentEnv, TurnBased, as_multi_agent
from flowrl.envs.validation import faults
from flowrl.envs.validation.faults import error
from flowrl.trees import named_leaves


class MultiAgentCheck(EnvCheck):
    """Steps the env as training does, and holds each agent to the rules for a single one.

    Attributes:
        agents: The spaces of each agent that took part.
        turn_based: Whether one agent acts at a time.
    """

    def __init__(self, factory: EnvFactory, *, episodes: int, max_episode_steps: int, max_s: float) -> None:
        self.agents: dict[Agent, Spaces] = {}
        self.turn_based = False
        super().__init__(factory, episodes=episodes, max_episode_steps=max_episode_steps, max_s=max_s)

    @contextlib.contextmanager
    def _made(self) -> Iterator[MultiAgentEnv]:
        self._where = ""
        env = self._call("making the env", self._make)
        self._readers: dict[Agent, tuple[InfoMasks, Choices, Layout]] = {}
        try:
            game = as_multi_agent(env, self._notices)
            self.turn_based = isinstance(game, TurnBased)
            yield game
        finally:
            self._where = ""
            self._call("close()", lambda: env.close())

    def _episode(self, env: MultiAgentEnv, seed: int) -> Iterator[int]:
        rng, action_spaces = np.random.default_rng(seed), dict[Agent, Any]()
        self._where = when = f"at the reset of episode {seed + 1}"
        sights = self._call("reset()", env.reset, seed)
        for step in itertools.count(1):
            actions, digests = {}, []
            for sight in sights:
                self._where = f"for {sight.agent}, {when}"
                allowed = self._see(env, sight)
                leaves = named_leaves(self._layout.unpack(self._layout.pack(sight.obs)))
                digests.append(hash((sight.agent, sight.reward, *(leaf.tobytes() for _, leaf in leaves))))
                if not self._ended:
                    if sight.agent not in action_spaces:
                        action_spaces[sight.agent] = copy.deepcopy(self.agents[sight.agent].action_space)
                        action_spaces[sight.agent].seed(int(rng.integers(2**31)))
                    actions[sight.agent] = _random_action(action_spaces[sight.agent], allowed, rng)
            self._where, self._ended = when, env.over
            if step == 1 and not actions:
                remedy = "Fill self.agents in reset(), and give each of them an observation."
                self._require([error("agents", "no agent can act", remedy)])
            yield hash(tuple(digests))
            if self._ended:
                return
            self._where = when = f"at step {step} of episode {seed + 1}"
            began = time.perf_counter()
            sights = self._call("step()", env.step, actions)
            self.steps, self.step_s = self.steps + 1, self.step_s + time.perf_counter() - began

    def _see(self, game: MultiAgentEnv, sight: AgentStep) -> Any:
        """Checks what one agent is given, and returns the mask of its allowed actions."""
        if sight.agent not in self._readers:
            self._meet(game.env, sight.agent)
        self._masks, self._choices, self._layout = self._readers[sight.agent]
        self._ended = sight.terminated or sight.truncated
        self._require(faults.reward_faults(sight.reward))
        return self._observe(self.agents[sight.agent], sight.obs, sight.info)

    def _meet(self, env: Any, agent: Agent) -> None:
        given = {name: self._call(f"{name}()", getattr(env, name), agent) for name in Spaces._fields}
        found = faults.space_faults(types.SimpleNamespace(**given))
        remedy = "Return one of gymnasium.spaces from that method."
        self._require(fault._replace(remedy=remedy) if "__init__" in fault.remedy else fault for fault in found)
        spaces = self.agents[agent] = Spaces(**given)
        self._require(faults.observed_mask_faults(*spaces))
        self._readers[agent] = InfoMasks(spaces.action_space, 1), Choices(*spaces), Layout(spaces.observation_space)
