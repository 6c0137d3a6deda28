"""Multi-agent envs as a worker drives them, on actors or in its own process. Nothing here may load JAX."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flowrl.dataflow.failure import Failure
from flowrl.envs.factory import EnvFactory
from flowrl.envs.games import Agent, Game, Sight, as_game
from flowrl.envs.hosted import EnvFailed
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.restarts import EnvRestarts
from flowrl.envs.vector import no_attribute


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


class HostedGame:
    """One multi-agent env. The step after an episode's end ignores its actions, and begins the next episode."""

    def __init__(
        self, factory: EnvFactory, info_keys: tuple[str, ...], group: str, worker: int, index: int, restart: int
    ) -> None:
        self._make: Callable[[], Game] = lambda: as_game(factory.make_single(worker, index))
        self._with_state = factory.global_state
        self._final_keys = (MASK_KEY, *info_keys)
        self._label = f"{group}[{index}]"
        self._params: Mapping[str, Any] = {}
        self._over = False
        # A replacement's env is made by its first reset, where an error can be survived.
        self._game: Game | None = None if restart else self._make()

    def receive(self, key: str, params: Mapping[str, Any]) -> None:
        """Takes env params, which are all that is published to an env."""
        self._params = params
        if self._game is not None:
            self._set_params(self._game)

    def reset(self, seed: int | None) -> Turn | EnvFailed:
        try:
            if self._game is None:
                self._game = self._make()
                self._set_params(self._game)
            sights = self._game.reset(seed)
            if self._game.over:
                raise ValueError("the env has no agents after reset()")
            return self._turn(self._game, sights, tuple(self._game.env.agents))
        except Exception as error:
            return self._failed(error, "reset()")

    def step(self, actions: Mapping[Agent, Any]) -> Turn | EnvFailed:
        if self._over:
            return self.reset(None)
        assert self._game is not None
        try:
            return self._turn(self._game, self._game.step(actions), None)
        except Exception as error:
            return self._failed(error, "step()")

    def close(self) -> None:
        game, self._game = self._game, None
        if game is not None:
            game.env.close()

    def _turn(self, game: Game, sights: list[Sight], agents: tuple[Agent, ...] | None) -> Turn:
        for index, sight in enumerate(sights):
            if sight.info:
                keys = self._final_keys if sight.terminated or sight.truncated else (MASK_KEY,)
                sights[index] = sight._replace(info={k: copy.deepcopy(sight.info[k]) for k in keys if k in sight.info})
        self._over = game.over
        return Turn(sights, agents, self._over, game.env.state() if self._with_state else None)

    def _set_params(self, game: Game) -> None:
        env = getattr(game.env, "unwrapped", game.env)
        for name, value in self._params.items():
            if not hasattr(env, name):
                raise no_attribute(env, name)
            setattr(env, name, copy.deepcopy(value))

    def _failed(self, error: Exception, doing: str) -> EnvFailed:
        with contextlib.suppress(Exception):  # A broken env may fail to close, too.
            self.close()
        return EnvFailed(Failure.of(error, doing, self._label))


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
