"""Multi-agent envs as a worker drives them, on actors or in its own process. Nothing here may load JAX."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flowrl.envs.games import Agent, Game, Sight, as_game
from flowrl.envs.hosted import EnvFailed, Hosted
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.restarts import EnvRestarts


class Turn(NamedTuple):
    """What a multi-agent env gave for one call.

    Attributes:
        sights: Their infos are cut down to the mask, and for agents that have ended, the chosen keys.
        agents: In an episode's first turn, the agents that it begins with. Else None.
        state: The env's `state()`, if that was asked for.
    """

    sights: list[Sight]
    agents: tuple[Agent, ...] | None
    over: bool
    state: Any

    @property
    def is_first(self) -> bool:
        return self.agents is not None


class HostedGame(Hosted[Game, Turn]):
    """An env with many agents. Its `step` takes an action for each agent that must act."""

    def _make(self) -> Game:
        return as_game(self._factory.make_single(self._worker, self._index))

    def _reset(self, env: Game, seed: int | None) -> Turn:
        sights = env.reset(seed)
        if env.over:
            raise ValueError("the env has no agents after reset()")
        return self._turn(env, sights, tuple(env.env.agents))

    def _step(self, env: Game, action: Mapping[Agent, Any]) -> Turn:
        return self._reset(env, None) if self._ended else self._turn(env, env.step(action), None)

    def _turn(self, game: Game, sights: list[Sight], agents: tuple[Agent, ...] | None) -> Turn:
        for index, sight in enumerate(sights):
            if sight.info:
                keys = (MASK_KEY, *self._info_keys) if sight.terminated or sight.truncated else (MASK_KEY,)
                sights[index] = sight._replace(info={k: copy.deepcopy(sight.info[k]) for k in keys if k in sight.info})
        self._ended = game.over
        return Turn(sights, agents, self._ended, game.env.state() if self._factory.global_state else None)


class LocalGames:
    """Multi-agent envs in the worker's own process, with the methods of `EnvActors`."""

    def __init__(self, make: Callable[[int], HostedGame], count: int, restarts: EnvRestarts | None) -> None:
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
