"""`flowrl eval` for envs with many agents."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowrl.cli.evaluation.env import check_finite
from flowrl.dataflow.context import derive_seed
from flowrl.envs.factory import EnvFactory
from flowrl.envs.multi_agent import Agent, AgentStep, allowed_actions
from flowrl.envs.remote.hosted import LocalEnvs
from flowrl.envs.remote.multi_agent_host import MultiAgentEnvHost, Turn
from flowrl.errors import ConfigError
from flowrl.policies.roster import Roster, match_by_name, random_script
from flowrl.rollout.episodes import Episode
from flowrl.runs.export.exported import ExportedPolicy, load_policy, policy_entry
from flowrl.runs.saving.checkpoint import Checkpoint

RANDOM = "random"


def play_games(
    checkpoint: Checkpoint,
    factory: EnvFactory,
    params: Mapping[str, Any],
    given: argparse.Namespace,
    film: Callable[[Any], None],
) -> list[tuple[Episode, bool]]:
    """Each episode, and whether it ended by itself. Against an opponent, the policy takes each seat in turn."""
    saved = checkpoint.summary["policies"]

    @functools.cache
    def player(name: str, agent: Agent) -> ExportedPolicy | None:
        if name == RANDOM and name not in saved:
            return None
        file = checkpoint.path / policy_entry(checkpoint, name)["file"]
        policy = load_policy(file, seed=derive_seed(given.seed, name, str(agent)))  # Each has a memory of its own.
        if factory.own_spaces_of(agent) != (policy.observation_space, policy.action_space):
            raise ConfigError(f"{name!r} does not fit the agent {agent!r}, which has {factory.own_spaces_of(agent)}")
        return policy

    rng = np.random.default_rng(given.seed)
    agents = list(factory.agent_spaces or ())
    own = None if given.opponent is None else given.policy or policy_entry(checkpoint, None)["name"]
    by_default = {agent: name for name, entry in saved.items() for agent in entry["agents"]}

    def seating(number: int, agent: Agent) -> str:
        if own is not None:
            return str(own if agent == agents[number % len(agents)] else given.opponent)
        return str(given.policy or by_default.get(str(agent)) or unseated(agent))

    def unseated(agent: Agent) -> Any:
        if not by_default:
            return policy_entry(checkpoint, None)["name"]
        if agent not in agents:  # The env did not announce it, so it goes by its name, as in training.
            seated = tuple(dict.fromkeys(by_default.values()))
            with contextlib.suppress(ConfigError):
                return match_by_name([agent], rng, Roster(trainable=seated, frozen=tuple(saved)))[agent]
        raise ConfigError(
            f"the run has no saved policy for {agent!r}, as when a script played it; "
            f"choose with --policy and --opponent among {', '.join([*saved, RANDOM])}"
        )

    def host(index: int, restart: int) -> MultiAgentEnvHost:
        return MultiAgentEnvHost(factory, given.info_keys, "eval", 0, index, 0)

    with LocalEnvs("eval", host, 1, None) as games:
        games.set_params(params)
        table = _Table(games, factory, player, _trainable(checkpoint), rng, given, film)
        return [table.play(number, functools.partial(seating, number)) for number in range(given.episodes)]


def count_outcomes(episodes: Sequence[Episode], factory: EnvFactory) -> tuple[list[Episode], dict[str, int]]:
    """Episodes against an opponent, with the return of the policy's own seat, and its wins, draws and losses."""
    agents = list(factory.agent_spaces or ())
    outcomes, scored = collections.Counter[str](), []
    for number, episode in enumerate(episodes):
        returns = {agent: total for agent, _, total in episode.seats}
        total = returns.pop(str(agents[number % len(agents)]), 0.0)
        gap = total - statistics.fmean(returns.values() or [0.0])
        outcomes["draws" if gap == 0 else "wins" if gap > 0 else "losses"] += 1
        scored.append(episode._replace(total_reward=total))
    return scored, {name: outcomes[name] for name in ("wins", "draws", "losses")}


def _trainable(checkpoint: Checkpoint) -> set[str]:
    stores = [
        one["state"] for one in checkpoint.manifest["state"]["resources"].values() if one["kind"] == "PolicyStore"
    ]
    return {policy["name"] for store in stores for policy in store["policies"] if policy["trainable"]}


@dataclasses.dataclass
class _Table:
    _games: LocalEnvs[Turn]
    _factory: EnvFactory
    _player: Callable[[str, Agent], ExportedPolicy | None]
    _trainable: set[str]
    _rng: np.random.Generator
    _given: argparse.Namespace
    _film: Callable[[Any], None]

    def play(self, number: int, seating: Callable[[Agent], str]) -> tuple[Episode, bool]:
        self._games.reset(derive_seed(self._given.seed, "eval", number) // 4)
        returns: dict[Agent, float] = {}
        info: dict[str, Any] = {}
        length = 0
        while True:
            turn, actions = self._games.collect()[0], {}
            self._film(None)
            for sight in turn.sights:
                policy = self._player(seating(sight.agent), sight.agent)
                if sight.agent not in returns and policy is not None:
                    policy.reset()
                check_finite(self._factory.label, "reward", sight.reward)
                returns[sight.agent] = returns.get(sight.agent, 0.0) + sight.reward
                if sight.terminated or sight.truncated:
                    info |= turn.info
                else:
                    check_finite(self._factory.label, "obs", sight.obs)
                    actions[sight.agent] = self._act(policy, sight)
            if turn.over or length == self._given.max_episode_steps:
                seats = tuple((str(agent), seating(agent), total) for agent, total in returns.items())
                # As in training, frozen opponents count only where nobody else plays.
                counted = [total for _, name, total in seats if name in self._trainable] or list(returns.values())
                return Episode(sum(counted), length, info=info if turn.over else {}, seats=seats), turn.over
            self._games.step(0, actions)
            length += 1

    def _act(self, policy: ExportedPolicy | None, sight: AgentStep) -> Any:
        if policy is None:
            space = self._factory.own_spaces_of(sight.agent).action_space
            return random_script(sight.obs, allowed_actions(sight), space, self._rng)
        return policy.act(sight.obs, sample=self._given.sample, mask=sight.mask, reward=sight.reward)
