"""Holds a multi-agent env for a worker, on an actor or in the worker's process. Nothing here may load JAX."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import NamedTuple

from flowrl.envs.infos.reading import StepInfos
from flowrl.envs.interfaces import Agent, Info
from flowrl.envs.layout import Layout, take_rows
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.multi_agent import STATE_KEY, AgentStep, MultiAgentEnv
from flowrl.envs.notices import EnvContractError
from flowrl.envs.remote.host import EnvFailed, Host
from flowrl.envs.validation.observations import ObservationCheck
from flowrl.envs.validation.sharing import Lease
from flowrl.trees import Tree


class Turn(NamedTuple):
    """What a multi-agent env gave for one call.

    Attributes:
        steps: Their infos are cut down to the mask.
        agents: In an episode's first turn, the agents that it begins with. Else None.
        state: The env's `state()`, if that was asked for.
        info: The chosen keys of the infos of the agents that have just ended.
    """

    steps: list[AgentStep]
    agents: tuple[Agent, ...] | None
    over: bool
    state: Tree
    info: Info

    @property
    def is_first(self) -> bool:
        return self.agents is not None


class MultiAgentEnvHost(Host[MultiAgentEnv, Turn]):
    """An env with many agents. Its `step` takes an action for each agent that must act."""

    _lease: Lease | None = None

    def close(self) -> None:
        if self._lease is not None:
            self._lease.release()
        super().close()

    def _make(self) -> MultiAgentEnv:
        made = self._factory.make_multi_agent(self._worker, self._index)
        self._lease = Lease(made.env, self._notices.label)
        self._state_check, fields = None, self._factory.info_fields
        self._infos = StepInfos(fields, 1, self._notices) if fields else None
        if self._factory.global_state:
            self._state_check = ObservationCheck.if_supported(made.env.state_space, self._notices, name=STATE_KEY)
        return made

    def _failed(self, error: Exception, doing: str) -> EnvFailed:
        return super()._failed(self._notices.named(error), doing)

    def _reset(self, env: MultiAgentEnv, seed: int | None) -> Turn:
        self._checks: dict[Agent, ObservationCheck | None] = {}
        steps = env.reset(seed)
        if env.over:
            raise ValueError("the env has no agents after reset()")
        return self._turn(env, steps, tuple(env.env.agents))

    def _step(self, env: MultiAgentEnv, action: Mapping[Agent, Tree]) -> Turn:
        return self._reset(env, None) if self._ended else self._turn(env, env.step(action), None)

    def _turn(self, env: MultiAgentEnv, steps: list[AgentStep], agents: tuple[Agent, ...] | None) -> Turn:
        source, info = "step()" if agents is None else "reset()", dict[str, object]()
        for index, step in enumerate(steps):
            if self._infos is not None and step.agent in self._checks:  # Its first info follows no step of its own.
                self._infos.clear()
                self._infos.read(0, step.info)
                step = step._replace(packed_info=self._infos.current[0].copy())
            steps[index] = step = self._checked(env, step, source)
            if given := step.info:
                steps[index] = step._replace(info={MASK_KEY: copy.deepcopy(step.mask)} if MASK_KEY in given else {})
                if step.terminated or step.truncated:
                    info |= {k: copy.deepcopy(given[k]) for k in self._info_keys if k in given and k != MASK_KEY}
        self._ended = env.over
        state = env.env.state() if self._factory.global_state else None
        if self._state_check is not None:
            self._state_check.check(state, "state()", self._ended)
        return Turn(steps, agents, self._ended, state, info)

    def _checked(self, env: MultiAgentEnv, step: AgentStep, source: str) -> AgentStep:
        """The step as the env gave it, which is how scripts get it, if a policy's arrays can hold it."""
        if step.agent not in self._checks:
            self._checks[step.agent] = ObservationCheck.if_supported(
                env.env.observation_space(step.agent), self._notices
            )
        # Some envs never use an agent's name again.
        check = self._checks.pop(step.agent) if step.terminated or step.truncated else self._checks[step.agent]
        if check is None:
            return step
        if step.obs is None and step.terminated:  # PettingZoo allows this, and nothing is learned from it.
            layout = Layout(env.env.observation_space(step.agent))
            return step._replace(obs=take_rows(layout.view(layout.zeros(1)), 0))
        try:
            check.check(step.obs, source, step.terminated)
        except EnvContractError as error:
            raise EnvContractError(f"for the agent {step.agent!r}, {error}") from None
        return step
