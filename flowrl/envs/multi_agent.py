"""One way to step PettingZoo's parallel and turn-based envs. It goes by their methods, and imports no PettingZoo."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from flowrl.envs.interfaces import AECEnv, Agent, Info, ParallelEnv, PettingZooEnv
from flowrl.envs.mask_method import METHOD, add_mask, takes
from flowrl.envs.masks import MASK_KEY, flatten_mask
from flowrl.envs.notices import EnvContractError, Notices
from flowrl.envs.spaces import mask_size
from flowrl.envs.validation.returned import NUMBER_TYPES, as_ends, as_reset_pair, as_reward
from flowrl.envs.validation.sharing import core_of
from flowrl.errors import ConfigError, quoted, suggest
from flowrl.trees import Array, Tree

STATE_KEY = "global_state"
"""Under this key, an observation holds the env's `state()`."""


class ManyAgentsError(ConfigError):
    """An env with many agents was used where one with a single agent is needed."""


class AgentStep(NamedTuple):
    """What one agent sees, and what it was paid since its last step. Unless it has ended, it must now act.

    Attributes:
        packed_info: The `info_fields` of `info`, once a host has read them.
    """

    agent: Agent
    obs: Tree
    info: Info
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    packed_info: Array | None = None

    @property
    def mask(self) -> Tree:
        return self.info.get(MASK_KEY)


def allowed_actions(step: AgentStep) -> Array | None:
    """What the masks in a step's observation and info both allow, or None if it has neither."""
    own = step.obs.get(MASK_KEY) if isinstance(step.obs, Mapping) else None
    masks = [flatten_mask(mask) for mask in (own, step.mask) if mask is not None]
    return np.logical_and.reduce(masks) if masks else None


def set_existing(env: object, name: str, value: object) -> None:
    """Sets an attribute that the env already has, to a copy of the value."""
    if not hasattr(env, name):
        raise no_attribute(env, name)
    setattr(env, name, copy.deepcopy(value))


def no_attribute(env: object, name: str) -> ConfigError:
    """The error for an env param that the env does not have."""
    public = [key for key in vars(env) if not key.startswith("_")]
    return ConfigError(f"set_env_params: {type(env).__name__} has no attribute {name!r}; {suggest(name, public)}")


def as_multi_agent(env: Any, notices: Notices) -> MultiAgentEnv:
    return TurnBased(env, notices) if hasattr(env, "last") else Parallel(env, notices)


def _reward(reward: Tree, agent: Agent) -> float:
    return float(reward) if type(reward) in NUMBER_TYPES else as_reward(reward, f"the reward of {agent!r}")


class MultiAgentEnv(abc.ABC):
    """An env whose `reset` and `step` return a step for each agent that must act, or has just ended."""

    turn_based = False

    def __init__(self, env: PettingZooEnv, notices: Notices) -> None:
        self.env = env
        self._notices = notices
        method = getattr(env, METHOD, None) or getattr(core_of(env), METHOD, None)
        self._mask_method = method if callable(method) else None
        self._masks_by_agent = callable(method) and takes(method, 1)

    @property
    def over(self) -> bool:
        return not self.env.agents

    @abc.abstractmethod
    def reset(self, seed: int | None) -> list[AgentStep]: ...

    @abc.abstractmethod
    def step(self, actions: Mapping[Agent, Tree]) -> list[AgentStep]: ...

    def set_attribute(self, name: str, value: object) -> None:
        """Sets an attribute that the env already has."""
        set_existing(core_of(self.env), name, value)

    def close(self) -> None:
        self.env.close()

    def _with_method_masks(self, steps: list[AgentStep]) -> list[AgentStep]:
        """Adds the masks of `action_masks(agent)`, or of an `action_masks()` that gives one mask or a dict."""
        if (method := self._mask_method) is None:
            return steps
        for index, step in enumerate(steps):
            if not (step.terminated or step.truncated) and mask_size(space := self.env.action_space(step.agent)):
                mask = method(step.agent) if self._masks_by_agent else method()
                if isinstance(mask, Mapping) and step.agent in mask:
                    mask = mask[step.agent]
                steps[index] = step._replace(info=add_mask(step.info, mask, space))
        return steps


class Parallel(MultiAgentEnv):
    """All agents that got an observation act at once. Some envs keep those that have ended in `agents`."""

    env: ParallelEnv

    @property
    def over(self) -> bool:
        return self._ended.issuperset(self.env.agents)

    def reset(self, seed: int | None) -> list[AgentStep]:
        observations, infos = as_reset_pair(self.env.reset(seed=seed), "observations, infos")
        _check_by_agent("reset()", observations=observations, infos=infos)
        self._owed: dict[Agent, float] = {}
        self._ended: set[Agent] = set()
        self._seen = {agent: observations[agent] for agent in self.env.agents if agent in observations}
        return self._with_method_masks(
            [AgentStep(agent, obs, infos.get(agent) or {}) for agent, obs in self._seen.items()]
        )

    def step(self, actions: Mapping[Agent, Tree]) -> list[AgentStep]:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        _check_by_agent(
            "step()", observations=observations, rewards=rewards, terminations=terminations, truncations=truncations
        )
        owed, seen, alive, steps = self._owed, self._seen, set(self.env.agents), []
        for agent, reward in rewards.items():
            owed[agent] = owed.get(agent, 0.0) + _reward(reward, agent)
        flags = {
            agent: as_ends(terminations.get(agent, False), truncations.get(agent, False), self._notices)
            for agent in {*alive, *seen}
        }
        flagged = {agent for agent in alive if any(flags[agent])}
        joining = alive - flagged - seen.keys()
        for agent in [*seen, *[agent for agent in observations if agent in joining]]:
            terminated, truncated = flags[agent]
            terminated = terminated or not (truncated or agent in alive)
            if agent in observations:
                seen[agent] = observations[agent]
            elif not (terminated or truncated):
                continue  # It sits this step out.
            obs = seen.pop(agent) if terminated or truncated else seen[agent]
            steps.append(AgentStep(agent, obs, infos.get(agent) or {}, owed.pop(agent, 0.0), terminated, truncated))
        self._ended = (self._ended & alive | flagged) - seen.keys()
        return self._with_method_masks(steps)


def _check_by_agent(source: str, **returned: object) -> None:
    for name, value in returned.items():
        if type(value) is not dict and not isinstance(value, Mapping):
            raise EnvContractError(f"the {name} from {source} must be a dict by agent, but they are {quoted(value)}")


class TurnBased(MultiAgentEnv):
    """One agent acts at a time. Its next step is at its own next turn, with all that it was paid in between."""

    env: AECEnv
    turn_based = True

    def reset(self, seed: int | None) -> list[AgentStep]:
        self.env.reset(seed=seed)
        self._paid: dict[Agent, float] = {}  # By `env.rewards`, since each agent's last turn.
        self._repeated: dict[Agent, float] = {}
        self._latest: dict[Agent, float] = {}
        self._count_rewards(after_move=True)
        return self._until_a_turn()

    def step(self, actions: Mapping[Agent, Tree]) -> list[AgentStep]:
        self.env.step(actions[self.env.agent_selection])
        self._count_rewards(after_move=True)
        return self._until_a_turn()

    def _until_a_turn(self) -> list[AgentStep]:
        env, steps = self.env, list[AgentStep]()
        while env.agents:
            obs, reward, terminated, truncated, info = env.last()
            agent = env.agent_selection
            reward = self._settle(agent, reward)
            step = AgentStep(agent, obs, info or {}, reward, *as_ends(terminated, truncated, self._notices))
            if not (step.terminated or step.truncated):
                return self._with_method_masks([*steps, step])
            steps.append(copy.deepcopy(step))  # The env steps on before anyone reads it.
            env.step(None)
            self._count_rewards(after_move=False)
        return steps

    def _count_rewards(self, *, after_move: bool) -> None:
        """The step that only removes an agent must clear `rewards`. Some envs leave them, and add them up again."""
        rewards = {agent: _reward(reward, agent) for agent, reward in getattr(self.env, "rewards", {}).items()}
        for agent, reward in rewards.items():
            totals = self._paid if after_move or reward != self._latest.get(agent) else self._repeated
            totals[agent] = totals.get(agent, 0.0) + reward
        self._latest = rewards

    def _settle(self, agent: Agent, given: object) -> float:
        """The reward that `last()` gave, without what was paid twice."""
        reward, paid, repeated = _reward(given, agent), self._paid.pop(agent, None), self._repeated.pop(agent, 0.0)
        if paid is None or not math.isfinite(reward) or _close(reward, paid):
            return reward
        problem = f"last() gave {agent!r} the reward {reward:g}, but env.rewards paid it {paid:g} since its last turn"
        if _close(reward, paid + repeated):
            remedy = "flowrl counts it once. Clear rewards in the step of an agent that has ended."
            self._notices.warn("reward repeated", f"{problem}: step(None) paid the last reward again", remedy)
            return paid
        remedy = "flowrl trains on last()'s. In step(), zero the mover's cumulative reward, then add the new rewards."
        self._notices.warn("reward sum", problem, remedy)
        return reward


def _close(one: float, other: float) -> bool:
    """The env may add up in float32."""
    return math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-5)
