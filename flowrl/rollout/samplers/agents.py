"""Agents in running episodes, and one compiled call for all those that a policy has to act for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from flowrl.envs.factory import EnvFactory
from flowrl.envs.layout import Array, Layout, check_form, take_rows
from flowrl.envs.masks import Choices, check_mask_size, flatten_mask
from flowrl.envs.multi_agent import STATE_KEY, Agent, AgentStep
from flowrl.envs.previous import ACTION_KEY, OBS_KEY, REWARD_KEY, Previous
from flowrl.errors import NonFiniteError
from flowrl.policies.policy import Policy
from flowrl.policies.roster import Listing
from flowrl.rollout.acting import Actor
from flowrl.rollout.samplers.columns import Chosen, Column, Seen
from flowrl.rollout.samplers.policy_cache import Loaded
from flowrl.trees import map_leaves, named_leaves


@dataclasses.dataclass(slots=True)
class AgentState:
    """One agent, for one episode.

    Attributes:
        seen: What it saw last, in the form that its policy takes.
        chosen: What the policy made of that, once it has acted.
        lane: Where its turns are recorded, if they are.
    """

    env: int
    agent: Agent
    policy: str
    listing: Listing
    total_reward: float = 0.0
    discounted: float = 0.0
    seen: Seen | None = None
    chosen: Chosen | None = None
    state: Any = None
    previous_action: Any = None
    lane: Column | None = None

    def __str__(self) -> str:
        return f"agent {self.agent!r} of env {self.env}"


class KindActor:
    """Acts for any policy of one kind, with one compiled function, on `rows` agents at a time."""

    def __init__(self, kind: Policy, env: EnvFactory, rows: int, seed: int) -> None:
        self.kind = kind
        self.actor = Actor(kind, rows, seed)
        self.levels = np.zeros(rows, np.float32)
        self._rows = rows
        self._layout = Layout(kind.spaces.observation_space)
        self._choices = Choices(*kind.spaces)
        self._previous = Previous(gym.spaces.Dict(), kind.spaces.action_space) if env.observe_previous else None
        self._with_state = env.global_state
        self._masked: bool | None = None
        self._blank_state = self.actor.blank_state()
        self.actor.warm_up(self._layout.view(self._layout.zeros(rows)))

    def see(self, seat: AgentState, sight: AgentStep, state: Any) -> Seen:
        """A copy of a sight, as the policy takes it."""
        obs, is_first = sight.obs, seat.seen is None
        if self._with_state or self._previous is not None:
            obs = dict(obs) if isinstance(obs, Mapping) else {OBS_KEY: obs}
            obs |= {STATE_KEY: state} if self._with_state else {}
            if self._previous is not None:
                obs[ACTION_KEY] = np.zeros(self._previous.size) if is_first else seat.previous_action
                obs[REWARD_KEY] = [0.0 if is_first else sight.reward]
        if is_first:
            check_form(self.kind.spaces.observation_space, obs, f"the policy {seat.policy!r} does not fit {seat}")
        packed = self._layout.pack(obs)
        if sight.truncated and not sight.terminated:  # Nothing acts on it, but its value is learned from.
            _check_finite([seat], self._layout.view(packed[None]), "")
        return Seen(packed, self._mask(seat, sight), is_first)

    def act(self, loaded: Loaded, seats: Sequence[AgentState], *, greedy: bool, worker: int) -> list[Any]:
        """The env's own action for each seat, which also keeps what was chosen."""
        actions: list[Any] = []
        for start in range(0, len(seats), self._rows):
            actions += self._act(loaded, seats[start : start + self._rows], greedy, worker)
        return actions

    def _act(self, loaded: Loaded, seats: Sequence[AgentState], greedy: bool, worker: int) -> list[Any]:
        padded = [*seats, *[seats[0]] * (self._rows - len(seats))]  # One shape, so that it compiles once.
        observations, masks, is_first = zip(*[seat.seen or () for seat in padded], strict=True)
        obs = self._layout.view(np.array(list(observations)))
        mask = np.array(masks) if self._masked else None
        self._check(padded, obs, mask, worker)
        state = self._blank_state
        if state is not None:
            state = map_leaves(lambda *rows: np.array(rows), *[state if s.state is None else s.state for s in padded])
        levels = self.levels[[seat.env for seat in padded]]
        fields, state = self.actor.call(
            (loaded.params, loaded.scales, levels), obs, mask, state, np.array(is_first), greedy=greedy
        )
        leaves, structure = jax.tree.flatten(fields)
        actions = self.actor.decode(fields["action"])
        encoded = None if self._previous is None else self._previous.encode(actions)
        state = None if state is None else jax.tree.map(np.asarray, state)
        for row, seat in enumerate(seats):
            seat.chosen = Chosen(leaves, structure, row, loaded.version)
            seat.state = None if state is None else take_rows(state, row)
            seat.previous_action = None if encoded is None else encoded[row]
        return [take_rows(actions, row) for row in range(len(seats))]

    def _mask(self, seat: AgentState, sight: AgentStep) -> Array | None:
        given, ended = sight.mask, sight.terminated or sight.truncated
        self._masked = given is not None if self._masked is None else self._masked
        if ended and (given is None or not self._masked):
            return np.ones(sum(self._choices.sizes), bool) if self._masked else None
        if self._masked != (given is not None):
            raise ValueError(f"the info of {seat} must have an action_mask with every observation, or with none")
        if given is None:
            return None
        mask = flatten_mask(given)
        if len(mask) != sum(self._choices.sizes):
            check_mask_size(len(mask), self.kind.spaces.action_space)
        return mask

    def _check(self, seats: Sequence[AgentState], obs: Any, mask: Array | None, worker: int) -> None:
        _check_finite(seats, obs, f" of worker {worker}")
        allowed = self._choices.allowed(obs, mask, len(seats))
        if allowed is not None and (stuck := self._choices.stuck(allowed)).any():
            raise ValueError(
                f"the action_mask of {seats[int(stuck.argmax())]} of worker {worker} allows no action; "
                "allow at least one option of each choice, or end the agent there"
            )


def _check_finite(seats: Sequence[AgentState], obs: Any, place: str) -> None:
    for name, leaf in named_leaves(obs, "obs"):
        if leaf.dtype.kind == "f" and not (finite := np.isfinite(leaf)).all():
            seat = seats[np.argwhere(~finite)[0][0]]
            raise NonFiniteError(f"{seat}{place} got {leaf[~finite][0]} in {name!r}")
