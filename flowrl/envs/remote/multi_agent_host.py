"""Multi-agent envs as a worker drives them, on actors or in its own process. Nothing here may load JAX."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym

from flowrl.envs.layout import Layout, take_rows
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.multi_agent import STATE_KEY, Agent, AgentStep, MultiAgentEnv, as_multi_agent
from flowrl.envs.notices import EnvContractError
from flowrl.envs.remote.host import EnvFailed, Hosted
from flowrl.envs.restarts import EnvRestarts
from flowrl.envs.spaces import is_supported
from flowrl.envs.validation.observations import ObservationCheck
from flowrl.envs.validation.sharing import Lease
from flowrl.trees import Tree


class Turn(NamedTuple):
    """What a multi-agent env gave for one call.

    Attributes:
        sights: Their infos are cut down to the mask, and for agents that have ended, the chosen keys.
        agents: In an episode's first turn, the agents that it begins with. Else None.
        state: The env's `state()`, if that was asked for.
    """

    sights: list[AgentStep]
    agents: tuple[Agent, ...] | None
    over: bool
    state: Any

    @property
    def is_first(self) -> bool:
        return self.agents is not None


class MultiAgentEnvHost(Hosted[MultiAgentEnv, Turn]):
    """An env with many agents. Its `step` takes an action for each agent that must act."""

    _lease: Lease | None = None

    def close(self) -> None:
        if self._lease is not None:
            self._lease.release()
        super().close()

    def _make(self) -> MultiAgentEnv:
        env = self._factory.make_single(self._worker, self._index)
        self._lease = Lease(env, self._notices.label)
        self._state_check = self._check_for(env.state_space, STATE_KEY) if self._factory.global_state else None
        return as_multi_agent(env, self._notices)

    def _failed(self, error: Exception, doing: str) -> EnvFailed:
        return super()._failed(self._notices.named(error), doing)

    def _reset(self, env: MultiAgentEnv, seed: int | None) -> Turn:
        self._checks: dict[Agent, ObservationCheck | None] = {}
        sights = env.reset(seed)
        if env.over:
            raise ValueError("the env has no agents after reset()")
        return self._turn(env, sights, tuple(env.env.agents))

    def _step(self, env: MultiAgentEnv, action: Mapping[Agent, Any]) -> Turn:
        return self._reset(env, None) if self._ended else self._turn(env, env.step(action), None)

    def _turn(self, game: MultiAgentEnv, sights: list[AgentStep], agents: tuple[Agent, ...] | None) -> Turn:
        source = "step()" if agents is None else "reset()"
        for index, sight in enumerate(sights):
            sights[index] = sight = self._checked(game, sight, source)
            if sight.info:
                keys = (MASK_KEY, *self._info_keys) if sight.terminated or sight.truncated else (MASK_KEY,)
                sights[index] = sight._replace(info={k: copy.deepcopy(sight.info[k]) for k in keys if k in sight.info})
        self._ended = game.over
        state = game.env.state() if self._factory.global_state else None
        if self._state_check is not None:
            _check(self._state_check, state, "state()", self._ended)
        return Turn(sights, agents, self._ended, state)

    def _checked(self, game: MultiAgentEnv, sight: AgentStep, source: str) -> AgentStep:
        """The sight as the env gave it, which is how scripts get it, if a policy's arrays can hold it."""
        if sight.agent not in self._checks:
            self._checks[sight.agent] = self._check_for(game.env.observation_space(sight.agent), "obs")
        # Some envs never use an agent's name again.
        check = self._checks.pop(sight.agent) if sight.terminated or sight.truncated else self._checks[sight.agent]
        if check is None:
            return sight
        if sight.obs is None and sight.terminated:  # PettingZoo allows this, and nothing is learned from it.
            layout = Layout(game.env.observation_space(sight.agent))
            return sight._replace(obs=take_rows(layout.view(layout.zeros(1)), 0))
        try:
            _check(check, sight.obs, source, sight.terminated)
        except EnvContractError as error:
            raise EnvContractError(f"for the agent {sight.agent!r}, {error}") from None
        return sight

    def _check_for(self, space: gym.Space[Any], name: str) -> ObservationCheck | None:
        """None for a space that only a script can play in."""
        return ObservationCheck(space, self._notices, name=name) if is_supported(space) else None


def _check(check: ObservationCheck, value: Tree, source: str, terminated: bool) -> None:
    fitting = check.fit(value, source)
    if check.has_choices:
        check.check_ranges(fitting, source, terminated)


class LocalMultiAgentEnvs:
    """Multi-agent envs in the worker's own process, with the methods of `EnvActors`."""

    def __init__(self, make: Callable[[int], MultiAgentEnvHost], count: int, restarts: EnvRestarts | None) -> None:
        self.count = count
        self._restarts = restarts
        self._steps = [0] * count
        self._replies: dict[int, Turn] = {}
        with contextlib.ExitStack() as closing:
            self._games = [closing.enter_context(contextlib.closing(make(index))) for index in range(count)]
            self._closing = closing.pop_all()

    def set_params(self, params: Mapping[str, Any]) -> None:
        for game in self._games:
            game.receive("env_params", params)

    def reset(self, seed: int) -> None:
        for index, game in enumerate(self._games):
            self._keep(index, game.reset(seed + index))

    def step(self, index: int, actions: Mapping[Agent, Any]) -> None:
        self._steps[index] += 1
        self._keep(index, self._games[index].step(actions))

    def collect(self) -> dict[int, Turn]:
        replies, self._replies = self._replies, {}
        return replies

    def close(self) -> None:
        self._closing.close()

    def _keep(self, index: int, reply: Turn | EnvFailed) -> None:
        while isinstance(reply, EnvFailed):
            error = reply.failure.to_error()
            if self._restarts is None:
                raise error
            reply = self._games[index].reset(self._restarts.after_error(f"env {index}", self._steps[index], error))
        self._replies[index] = reply
