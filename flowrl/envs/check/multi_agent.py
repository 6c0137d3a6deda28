"""Checks a PettingZoo env, stepped as in training."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from flowrl.envs.check import faults
from flowrl.envs.check.base import EnvCheck
from flowrl.envs.factory import Spaces
from flowrl.envs.interfaces import Agent
from flowrl.envs.multi_agent import AgentStep, MultiAgentEnv, as_multi_agent
from flowrl.trees import Tree


class MultiAgentCheck(EnvCheck[MultiAgentEnv]):
    _turn_based = False

    def describe(self) -> Iterator[tuple[str, object]]:
        yield "steps", "one agent at a time" if self._turn_based else "all agents at once"
        alike: dict[str, list[Agent]] = {}
        for agent, spaces in self.spaces.items():
            alike.setdefault(repr(spaces), []).append(agent)
        for agents in alike.values():
            more = f" and {len(agents) - 4} more" if len(agents) > 4 else ""
            yield "agents", ", ".join(map(str, agents[:4])) + more
            yield from zip(("observations", "actions"), self.spaces[agents[0]], strict=True)

    def _prepare(self, made: object) -> MultiAgentEnv:
        env = as_multi_agent(made, self._notices)
        self._turn_based = env.turn_based
        return env

    def _reset(self, env: MultiAgentEnv, seed: int) -> list[AgentStep]:
        return self._call("reset()", env.reset, seed)

    def _step(self, env: MultiAgentEnv, actions: Mapping[Agent, Tree]) -> list[AgentStep]:
        return self._call("step()", env.step, actions)

    def _is_over(self, env: MultiAgentEnv, actions: Mapping[Agent, Tree]) -> bool:
        return env.over

    def _spaces_of(self, env: MultiAgentEnv, agent: Agent) -> Spaces:
        spaces = Spaces(*(self._call(f"{name}()", getattr(env.env, name), agent) for name in Spaces._fields))
        self._require(faults.space_faults(spaces, "Return one of gymnasium.spaces from that method."))
        return spaces
