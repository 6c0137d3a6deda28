"""Plays a worker's multi-agent envs, with the policies that each episode is matched to."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowrl.envs.factory import EnvFactory
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.multi_agent import Agent, AgentStep, allowed_actions
from flowrl.envs.remote.multi_agent_host import Turn
from flowrl.envs.validation.returned import FLOAT32_MAX
from flowrl.errors import ConfigError, NonFiniteError
from flowrl.rollout.episodes import Episode
from flowrl.rollout.samplers.agents import AgentState, KindActor
from flowrl.rollout.samplers.columns import Columns, Step
from flowrl.rollout.samplers.policy_cache import PolicyCache


@dataclasses.dataclass
class _Table:
    """One env's running episode."""

    seats: dict[Agent, AgentState] = dataclasses.field(default_factory=dict)
    left: list[AgentState] = dataclasses.field(default_factory=list)
    to_act: list[tuple[AgentState, AgentStep]] = dataclasses.field(default_factory=list)
    info: dict[str, Any] = dataclasses.field(default_factory=dict)
    length: int = 0

    def total_reward(self) -> float:
        seats = [*self.left, *self.seats.values()]
        return sum(seat.total_reward for seat in [seat for seat in seats if seat.listing.trainable] or seats)


class MultiAgentSampler:
    """Each policy gets one call for all its agents that are ready, in all envs. Trainable ones are recorded.

    Attributes:
        lanes: The recorded turns, by policy.
        touched: The policies whose lanes have grown since this was last cleared.
        env_steps: The envs' real steps so far.
        agent_steps: The actions that were taken in them.
    """

    def __init__(
        self,
        envs: Any,
        factory: EnvFactory,
        players: PolicyCache,
        actors: Mapping[str, KindActor],
        *,
        make_lanes: Callable[[str, KindActor], Columns],
        worker: int,
        clip_rewards: bool,
    ) -> None:
        self.lanes: dict[str, Columns] = {}
        self.touched: dict[str, None] = {}
        self.env_steps = self.agent_steps = 0
        self._envs, self._factory, self._players, self._actors = envs, factory, players, actors
        self._make_lanes, self._worker, self._clip_rewards = make_lanes, worker, clip_rewards
        self._fitting: set[tuple[Agent, str]] = set()
        self._tables = [_Table() for _ in range(envs.count)]

    def reset(self, seed: int) -> None:
        """Begins a new episode in every env."""
        self._envs.reset(seed)
        self._ready: list[int] = []
        self._unseen = set(range(self._envs.count))

    def play(self, steps: int, *, greedy: bool, record: bool) -> list[Episode]:
        """Plays until one env has made this many steps, resets included, and returns the episodes that ended."""
        made, episodes = [0] * self._envs.count, []
        while max(made) < steps:
            self._act(greedy)
            for index, turn in self._envs.collect().items():
                made[index] += index not in self._unseen
                self._unseen.discard(index)
                self._take(index, turn, record)
                self._ready.append(index)
                if turn.over:
                    episodes.append(self._finish(index))
        return episodes

    def running(self) -> tuple[Any, Any]:
        """Each env's return and length so far."""
        tables = self._tables
        return np.array([table.total_reward() for table in tables]), np.array([table.length for table in tables])

    def seats(self, index: int) -> tuple[tuple[str, str, float], ...]:
        """Each agent's name, policy and return so far, in one env's running episode."""
        table = self._tables[index]
        return tuple((str(seat.agent), seat.policy, seat.total_reward) for seat in [*table.left, *table.seats.values()])

    def _act(self, greedy: bool) -> None:
        actions: dict[int, dict[Agent, Any]] = {index: {} for index in self._ready}
        by_policy: dict[str, list[AgentState]] = {}
        for index in self._ready:
            table = self._tables[index]
            for seat, sight in table.to_act:
                if seat.listing.script is None:
                    by_policy.setdefault(seat.policy, []).append(seat)
                else:
                    actions[index][seat.agent] = self._run_script(seat, sight)
            self.agent_steps += len(table.to_act)
            table.to_act = []
        for name, seats in by_policy.items():
            loaded = self._players.load(name, seats[0].listing)
            chosen = self._actor(seats[0]).act(loaded, seats, greedy=greedy, worker=self._worker)
            for seat, action in zip(seats, chosen, strict=True):
                actions[seat.env][seat.agent] = action
        self._ready = []
        for index, own in actions.items():
            self._envs.step(index, own)

    def _take(self, index: int, turn: Turn, record: bool) -> None:
        if turn.agents is not None:
            self._finish(index)  # An episode is still running only if its env was made again. It is dropped.
        table = self._tables[index]
        if turn.agents is None:
            table.length += 1
            self.env_steps += 1
        arrived = dict.fromkeys([*(turn.agents or ()), *[sight.agent for sight in turn.sights]])
        if agents := [agent for agent in arrived if agent not in table.seats]:
            self._seat(index, agents)
        for sight in turn.sights:
            seat = table.seats[sight.agent]
            if not abs(sight.reward) <= FLOAT32_MAX:  # A NaN is not, either.
                raise NonFiniteError(f"{seat} of worker {self._worker} got {sight.reward} in 'reward'")
            seat.total_reward += sight.reward
            ended = sight.terminated or sight.truncated
            if seat.listing.script is None and not (ended and seat.seen is None):
                self._observe(seat, sight, turn.state, record)
            if ended:
                table.info |= {key: value for key, value in sight.info.items() if key != MASK_KEY}
                self._leave(table, seat)
            else:
                table.to_act.append((seat, sight))

    def _seat(self, index: int, agents: Sequence[Agent]) -> None:
        for agent, name in self._players.match(agents).items():
            seat = self._tables[index].seats[agent] = AgentState(index, agent, name, self._players.listings[name])
            if seat.listing.kind is not None and (agent, seat.listing.kind) not in self._fitting:
                self._check_actions(seat, seat.listing.kind)

    def _check_actions(self, seat: AgentState, kind: str) -> None:
        if (spaces := (self._factory.agent_spaces or {}).get(seat.agent)) is None:
            return  # The env did not announce this agent.
        if (own := self._actors[kind].kind.spaces.action_space) != spaces.action_space:
            raise ConfigError(
                f"match chose {seat.policy!r} for {seat.agent!r}, but it acts in {own}, "
                f"and that agent in {spaces.action_space}"
            )
        self._fitting.add((seat.agent, kind))

    def _observe(self, seat: AgentState, sight: AgentStep, state: Any, record: bool) -> None:
        actor = self._actor(seat)
        seat.seen = actor.see(seat, sight, state)
        if seat.seen.is_first and record and seat.listing.trainable and seat.policy in self._players.listings:
            if seat.policy not in self.lanes:
                self.lanes[seat.policy] = self._make_lanes(seat.policy, actor)
            seat.lane = self.lanes[seat.policy].take()
        if seat.lane is None:
            return
        step = None
        if seat.chosen is not None:
            reward = min(max(sight.reward, -1.0), 1.0) if self._clip_rewards else sight.reward
            seat.discounted = (actor.kind.normalize_rewards_gamma or 0.0) * seat.discounted + reward
            step = Step(seat.chosen, reward, sight.terminated, sight.truncated, seat.discounted)
        seat.lane.add(step, seat.seen)
        self.touched[seat.policy] = None

    def _leave(self, table: _Table, seat: AgentState) -> None:
        table.left.append(table.seats.pop(seat.agent))
        self._players.leave(seat.policy)
        if seat.lane is not None and seat.policy in self.lanes:
            self.lanes[seat.policy].give_back(seat.lane)
        seat.seen = seat.chosen = seat.lane = None

    def _finish(self, index: int) -> Episode:
        seats = self.seats(index)
        table, self._tables[index] = self._tables[index], _Table()
        for seat in list(table.seats.values()):
            self._leave(table, seat)
        return Episode(table.total_reward(), table.length, self._worker, index, table.info, seats)

    def _actor(self, seat: AgentState) -> KindActor:
        return self._actors[seat.listing.kind or ""]

    def _run_script(self, seat: AgentState, sight: AgentStep) -> Any:
        assert seat.listing.script is not None
        space = self._factory.own_spaces_of(seat.agent).action_space
        return seat.listing.script(sight.obs, allowed_actions(sight), space, self._players.rng)
