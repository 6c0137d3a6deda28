"""Plays a worker's multi-agent envs, with the policies that each episode is matched to."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from flowrl.envs.interfaces import Agent
from flowrl.envs.multi_agent import AgentStep, allowed_actions
from flowrl.envs.remote.multi_agent_host import MultiAgentEnvHost, Turn
from flowrl.envs.validation.returned import FLOAT32_MAX
from flowrl.errors import ConfigError, NonFiniteError
from flowrl.rollout.context import WorkerContext
from flowrl.rollout.episodes import Episode, total_reward
from flowrl.rollout.group import Fragments
from flowrl.rollout.policy_cache import PolicyCache
from flowrl.rollout.sampler import Sampler
from flowrl.rollout.samplers.agents import AgentState, KindActor
from flowrl.rollout.samplers.columns import Columns, Step
from flowrl.rollout.samplers.finite import non_finite
from flowrl.trees import Array, Tree


@dataclasses.dataclass
class _RunningEpisode:
    playing: dict[Agent, AgentState] = dataclasses.field(default_factory=dict)
    ended: list[AgentState] = dataclasses.field(default_factory=list)
    to_act: list[tuple[AgentState, AgentStep]] = dataclasses.field(default_factory=list)
    info: dict[str, object] = dataclasses.field(default_factory=dict)
    length: int = 0


class MultiAgentSampler(Sampler):
    """Each policy gets one call for all its agents that are ready, in all envs. Trainable ones are recorded."""

    def __init__(self, context: WorkerContext, policies: PolicyCache) -> None:
        self._context, self._spec, self._policies = context, context.spec, policies
        self._envs = context.hosted_envs(MultiAgentEnvHost)
        self._actors = {kind: KindActor(context, policies, kind) for kind in policies.kinds}
        self._columns: dict[str, Columns] = {}
        policies.on_removal = lambda name: self._columns.pop(name, None)
        self._grown: dict[str, None] = {}  # The policies whose columns have new rows, in order.
        self._fitting: set[tuple[Agent, str]] = set()
        self._episodes = [_RunningEpisode() for _ in range(context.spec.num_envs)]

    def start(self) -> None:
        self._envs.acquire()
        for actor in self._actors.values():
            actor.warm_up()
        self._envs.wait_until_ready()

    def reset(self, seed: int) -> None:
        self._envs.reset(seed)
        self._ready: list[int] = []
        self._unseen = set(range(len(self._episodes)))

    def sample(self, length: int) -> Fragments:
        """Plays long enough for each agent to take `length` turns. Rows that fill no fragment wait."""
        episodes = self._play(length * self._spec.env.steps_per_round, greedy=False, record=True)
        self._context.counts["agent_steps"] += self._agent_steps
        grown, self._grown = [self._columns[name] for name in self._grown if name in self._columns], {}
        batches = [batch for columns in grown for batch in columns.fragments(length, self._spec.columns)]
        return Fragments(batches, self._env_steps, episodes)

    def play(self, steps: int, *, greedy: bool) -> list[Episode]:
        return self._play(steps, greedy=greedy, record=False)

    def unfinished(self) -> list[Episode]:
        return [self._episode(index, {}) for index in range(len(self._episodes))]

    def set_env_params(self, params: Mapping[str, object]) -> None:
        self._envs.set_params(params)

    def close(self) -> None:
        if self._envs.running:
            self._envs.release()

    def _play(self, steps: int, *, greedy: bool, record: bool) -> list[Episode]:
        """Plays until one env has made this many steps, resets included, and returns the episodes that ended."""
        made, episodes = [0] * len(self._episodes), []
        self._env_steps = self._agent_steps = 0
        while max(made) < steps:
            self._act(greedy)
            for index, turn in self._envs.collect().items():
                made[index] += index not in self._unseen
                self._unseen.discard(index)
                self._take(index, turn, record)
                self._ready.append(index)
                if turn.over:
                    episodes.append(self._episode(index, self._episodes[index].info))
                    self._clear(index)
        return episodes

    def _act(self, greedy: bool) -> None:
        actions: dict[int, dict[Agent, Tree]] = {index: {} for index in self._ready}
        by_policy: dict[str, list[AgentState]] = {}
        for index in self._ready:
            episode = self._episodes[index]
            for agent, step in episode.to_act:
                if (script := agent.listing.script) is None:
                    by_policy.setdefault(agent.policy, []).append(agent)
                else:
                    space = self._spec.env.own_spaces_of(agent.name).action_space
                    actions[index][agent.name] = script(step.obs, allowed_actions(step), space, self._policies.rng)
            self._agent_steps += len(episode.to_act)
            episode.to_act = []
        for agents in by_policy.values():
            for agent, action in zip(agents, self._actor(agents[0]).act(agents, greedy), strict=True):
                actions[agent.env][agent.name] = action
        self._ready = []
        for index, own in actions.items():
            self._envs.step(index, own)

    def _take(self, index: int, turn: Turn, record: bool) -> None:
        if turn.agents is None:
            self._episodes[index].length += 1
            self._env_steps += 1
        else:
            self._clear(index)  # An episode is still running only if its env was made again. It is dropped.
        episode = self._episodes[index]
        episode.info |= turn.info
        arrived = dict.fromkeys([*(turn.agents or ()), *[step.agent for step in turn.steps]])
        if joining := [name for name in arrived if name not in episode.playing]:
            self._match(index, joining)
        for step in turn.steps:
            agent = episode.playing[step.agent]
            if not abs(step.reward) <= FLOAT32_MAX:  # A NaN is not, either.
                raise NonFiniteError(f"{agent} of worker {self._context.index} got {step.reward} in 'reward'")
            if step.packed_info is not None:
                self._check_info(agent, step.packed_info)
            agent.total_reward += step.reward
            ended = step.terminated or step.truncated
            if agent.listing.script is None and not (ended and agent.seen is None):
                self._observe(agent, step, turn.state, record)
            if ended:
                self._leave(episode, agent)
            else:
                episode.to_act.append((agent, step))

    def _check_info(self, agent: AgentState, packed: Array) -> None:
        if not np.abs(packed).max() <= FLOAT32_MAX:
            name, _, value = next(
                non_finite(self._spec.env.info_fields.unpack(packed[None], np.float64), "info", FLOAT32_MAX)
            )
            raise NonFiniteError(f"{agent} of worker {self._context.index} got {value} in {name!r}")

    def _match(self, index: int, names: Sequence[Agent]) -> None:
        for name, policy in self._policies.match(names).items():
            listing = self._policies.listings[policy]
            self._episodes[index].playing[name] = AgentState(index, name, policy, listing)
            if listing.kind is None or (name, listing.kind) in self._fitting:
                continue
            if (spaces := (self._spec.env.agent_spaces or {}).get(name)) is None:
                continue  # The env did not announce this agent.
            if (own := self._policies.kinds[listing.kind].spaces.action_space) != spaces.action_space:
                raise ConfigError(
                    f"match chose {policy!r} for {name!r}, but it acts in {own}, "
                    f"and that agent in {spaces.action_space}"
                )
            self._fitting.add((name, listing.kind))

    def _observe(self, agent: AgentState, step: AgentStep, env_state: Tree, record: bool) -> None:
        actor, policy = self._actor(agent), agent.policy
        agent.seen = seen = actor.see(agent, step, env_state)
        if seen.is_first and record and agent.listing.trainable and policy in self._policies.listings:
            if policy not in self._columns:
                source = self._context.index, self._context.restart
                self._columns[policy] = Columns(policy, actor.layout, self._spec.env.info_fields, *source)
            agent.column = self._columns[policy].take()
        if agent.column is not None:
            outcome = step.reward, step.terminated, step.truncated, step.packed_info
            agent.column.add(agent.chosen and Step(agent.chosen, *outcome), seen)
            self._grown[policy] = None

    def _leave(self, episode: _RunningEpisode, agent: AgentState) -> None:
        episode.ended.append(episode.playing.pop(agent.name))
        self._policies.leave(agent.policy)
        if agent.column is not None and agent.policy in self._columns:
            self._columns[agent.policy].give_back(agent.column)
        agent.seen = agent.chosen = agent.column = None

    def _episode(self, index: int, info: Mapping[str, object]) -> Episode:
        episode = self._episodes[index]
        agents = [*episode.ended, *episode.playing.values()]
        seats = tuple((str(agent.name), agent.policy, agent.total_reward) for agent in agents)
        total = total_reward([(agent.total_reward, agent.listing.trainable) for agent in agents])
        return Episode(total, episode.length, self._context.index, index, info, seats)

    def _clear(self, index: int) -> None:
        episode, self._episodes[index] = self._episodes[index], _RunningEpisode()
        for agent in list(episode.playing.values()):
            self._leave(episode, agent)

    def _actor(self, agent: AgentState) -> KindActor:
        return self._actors[agent.listing.kind or ""]
