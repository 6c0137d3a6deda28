"""One way to step PettingZoo's parallel and turn-based envs. It goes by their methods, and imports no PettingZoo."""

from __future__ import annotations

import abc
import copy
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowrl.envs.masks import MASK_KEY, flatten_mask
from flowrl.errors import ConfigError, suggest

Agent: TypeAlias = Hashable

STATE_KEY = "global_state"
"""Under this key, an observation holds the env's `state()`."""


class ManyAgentsError(ConfigError):
    """An env with many agents was used where one with a single agent is needed."""


class Sight(NamedTuple):
    """What one agent sees, and what it was paid since its last sight. Unless it has ended, it must now act."""

    agent: Agent
    obs: Any
    info: Mapping[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False

    @property
    def mask(self) -> Any:
        return self.info.get(MASK_KEY)


def allowed_actions(sight: Sight) -> Any:
    """What the masks in a sight's observation and info both allow, or None if it has neither."""
    own = sight.obs.get(MASK_KEY) if isinstance(sight.obs, Mapping) else None
    masks = [flatten_mask(mask) for mask in (own, sight.mask) if mask is not None]
    return np.logical_and.reduce(masks) if masks else None


def is_game(env: Any) -> bool:
    """Whether an env has PettingZoo's interface, in which the spaces are methods."""
    return callable(getattr(env, "observation_space", None)) and callable(getattr(env, "action_space", None))


def no_attribute(env: Any, name: str) -> ConfigError:
    """The error for an env param that the env does not have."""
    public = [key for key in vars(env) if not key.startswith("_")]
    return ConfigError(f"set_env_params: {type(env).__name__} has no attribute {name!r}; {suggest(name, public)}")


def as_game(env: Any) -> Game:
    return TurnBased(env) if hasattr(env, "last") else Parallel(env)


class Game(abc.ABC):
    """An env whose `reset` and `step` return the sights of the agents that must act, or have just ended."""

    def __init__(self, env: Any) -> None:
        self.env = env

    @property
    def over(self) -> bool:
        return not self.env.agents

    @abc.abstractmethod
    def reset(self, seed: int | None) -> list[Sight]: ...

    @abc.abstractmethod
    def step(self, actions: Mapping[Agent, Any]) -> list[Sight]: ...

    def set_attribute(self, name: str, value: Any) -> None:
        """Sets an attribute that the env already has."""
        env = getattr(self.env, "unwrapped", self.env)
        if not hasattr(env, name):
            raise no_attribute(env, name)
        setattr(env, name, copy.deepcopy(value))

    def close(self) -> None:
        self.env.close()


class Parallel(Game):
    """All agents that got an observation act at once. Some envs keep those that have ended in `agents`."""

    @property
    def over(self) -> bool:
        return self._ended.issuperset(self.env.agents)

    def reset(self, seed: int | None) -> list[Sight]:
        returned = self.env.reset(seed=seed)
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise TypeError(f"reset() must return (observations, infos), not {type(returned).__name__}")
        observations, infos = returned
        self._owed: dict[Agent, float] = {}
        self._ended: set[Agent] = set()
        self._seen = {agent: observations[agent] for agent in self.env.agents if agent in observations}
        return [Sight(agent, obs, infos.get(agent) or {}) for agent, obs in self._seen.items()]

    def step(self, actions: Mapping[Agent, Any]) -> list[Sight]:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        owed, seen, alive, sights = self._owed, self._seen, set(self.env.agents), []
        for agent, reward in rewards.items():
            owed[agent] = owed.get(agent, 0.0) + float(reward)
        flagged = {agent for agent in alive if terminations.get(agent) or truncations.get(agent)}
        joining = alive - flagged - seen.keys()
        for agent in [*seen, *[agent for agent in observations if agent in joining]]:
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (truncated or agent in alive)
            if agent in observations:
                seen[agent] = observations[agent]
            elif not (terminated or truncated):
                continue  # It sits this step out.
            obs = seen.pop(agent) if terminated or truncated else seen[agent]
            sights.append(Sight(agent, obs, infos.get(agent) or {}, owed.pop(agent, 0.0), terminated, truncated))
        self._ended = (self._ended & alive | flagged) - seen.keys()
        return sights


class TurnBased(Game):
    """One agent acts at a time. Its next sight is at its own next turn, with all that it was paid in between."""

    def reset(self, seed: int | None) -> list[Sight]:
        self.env.reset(seed=seed)
        return self._until_a_turn()

    def step(self, actions: Mapping[Agent, Any]) -> list[Sight]:
        self.env.step(actions[self.env.agent_selection])
        return self._until_a_turn()

    def _until_a_turn(self) -> list[Sight]:
        env, sights = self.env, list[Sight]()
        while env.agents:
            obs, reward, terminated, truncated, info = env.last()
            sight = Sight(env.agent_selection, obs, info or {}, float(reward), bool(terminated), bool(truncated))
            if not (terminated or truncated):
                return [*sights, sight]
            sights.append(copy.deepcopy(sight))  # The env steps on before anyone reads it.
            env.step(None)
        return sights
