"""Agents in running episodes, and one call for all those that a policy has to act for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import gymnasium as gym
import jax
import numpy as np

from flowrl.envs.interfaces import Agent
from flowrl.envs.layout import Layout, take_rows
from flowrl.envs.masks import Choices, InfoMasks
from flowrl.envs.multi_agent import STATE_KEY, AgentStep
from flowrl.envs.previous import ACTION_KEY, OBS_KEY, REWARD_KEY, Previous
from flowrl.envs.spaces import check_form
from flowrl.errors import NonFiniteError
from flowrl.policies.inference.runner import LoadedWeights
from flowrl.policies.roster import Listing
from flowrl.rollout.context import WorkerContext
from flowrl.rollout.policy_cache import PolicyCache
from flowrl.rollout.samplers.columns import Chosen, Column, Seen
from flowrl.rollout.samplers.finite import non_finite
from flowrl.trees import Array, Tree, map_leaves


@dataclasses.dataclass(slots=True)
class AgentState:
    """One agent, for one episode.

    Attributes:
        seen: What it saw last, in the form that its policy takes.
        chosen: What the policy made of that, once it has acted.
        state: Its policy's recurrent state.
        column: Where its turns are recorded, if they are.
    """

    env: int
    name: Agent
    policy: str
    listing: Listing
    total_reward: float = 0.0
    seen: Seen | None = None
    chosen: Chosen | None = None
    state: Tree = None
    previous_action: Array | None = None
    column: Column | None = None

    def __str__(self) -> str:
        return f"agent {self.name!r} of env {self.env}"


class KindActor:
    """Turns agents' steps into the rows of one kind's runner, and its answers into their actions."""

    def __init__(self, context: WorkerContext, policies: PolicyCache, kind: str) -> None:
        self._worker, self._policies, self._kind = context.index, policies, kind
        self._runner, self._rows, env = policies.runners[kind], policies.rows, context.spec.env
        self._space, actions = policies.kinds[kind].spaces
        self.layout = Layout(self._space)
        self._choices, self._masks = Choices(self._space, actions), InfoMasks(actions, 1)
        self._previous = Previous(gym.spaces.Dict(), actions) if env.observe_previous else None
        self._with_env_state = env.global_state
        self._masked: bool | None = None

    def warm_up(self) -> None:
        self._runner.warm_up(self.layout.view(self.layout.zeros(self._rows)))

    def see(self, agent: AgentState, step: AgentStep, env_state: Tree) -> Seen:
        """A copy of what an agent sees, as its policy takes it."""
        obs, is_first, ended = step.obs, agent.seen is None, step.terminated or step.truncated
        if self._with_env_state or self._previous is not None:
            obs = dict(obs) if isinstance(obs, Mapping) else {OBS_KEY: obs}
            obs |= {STATE_KEY: env_state} if self._with_env_state else {}
            if self._previous is not None:
                obs[ACTION_KEY] = np.zeros(self._previous.size) if is_first else agent.previous_action
                obs[REWARD_KEY] = [0.0 if is_first else step.reward]
        if is_first:
            check_form(self._space, obs, f"the policy {agent.policy!r} does not fit {agent}")
        packed, mask = self.layout.pack(obs), step.mask
        if ended and not step.terminated:  # Nothing acts on it, but its value is learned from.
            _check_finite([agent], self.layout.view(packed[None]), "")
        if self._masked is None:
            self._masked = mask is not None
        if not ended and self._masked != (mask is not None):
            raise ValueError(f"the info of {agent} must have an action_mask with every observation, or with none")
        return Seen(packed, self._masks.parse(mask, final=ended) if self._masked else None, is_first)

    def act(self, agents: Sequence[AgentState], greedy: bool) -> list[Tree]:
        """The env's own action for each of one policy's agents. They keep what was chosen."""
        weights, rows = self._policies.load(agents[0].policy, agents[0].listing).loaded, self._rows
        calls = (self._act(weights, agents[start : start + rows], greedy) for start in range(0, len(agents), rows))
        return [action for actions in calls for action in actions]

    def _act(self, weights: LoadedWeights, agents: Sequence[AgentState], greedy: bool) -> list[Tree]:
        padded = [*agents, *[agents[0]] * (self._rows - len(agents))]  # One shape, so that it compiles once.
        observations, masks, is_first = zip(*[agent.seen or () for agent in padded], strict=True)
        obs, mask = self.layout.view(np.array(list(observations))), np.array(masks) if self._masked else None
        _check_finite(padded, obs, f" of worker {self._worker}")
        allowed = self._choices.allowed(obs, mask, self._rows)
        if allowed is not None and (stuck := self._choices.stuck(allowed)).any():
            raise ValueError(
                f"the action_mask of {padded[int(stuck.argmax())]} of worker {self._worker} allows no action; "
                "allow at least one option of each choice, or end the agent there"
            )
        if (state := self._runner.blank_state) is not None:
            state = map_leaves(lambda *rows: np.array(rows), *[state if a.state is None else a.state for a in padded])
        levels = self._policies.levels[self._kind][[agent.env for agent in padded]]
        fields, state = self._runner.act(
            weights, obs, levels=levels, greedy=greedy, mask=mask, state=state, is_first=np.array(is_first)
        )
        leaves, structure = jax.tree.flatten(fields)
        actions = self._runner.decode(fields["action"])
        encoded = None if self._previous is None else self._previous.encode(actions)
        state = None if state is None else jax.tree.map(np.asarray, state)
        for row, agent in enumerate(agents):
            agent.chosen = Chosen(leaves, structure, row, weights.version)
            agent.state = None if state is None else take_rows(state, row)
            agent.previous_action = None if encoded is None else encoded[row]
        return [take_rows(actions, row) for row in range(len(agents))]


def _check_finite(agents: Sequence[AgentState], obs: Tree, place: str) -> None:
    for name, (row, *_), value in non_finite(obs, "obs"):
        raise NonFiniteError(f"{agents[row]}{place} got {value} in {name!r}")
