"""`flowrl eval` for envs with many agents."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from flowrl.cli.evaluation.env import check_finite, episode_seed
from flowrl.cli.evaluation.video import Film
from flowrl.dataflow.context import derive_seed
from flowrl.envs.factory import EnvFactory
from flowrl.envs.interfaces import Agent
from flowrl.envs.multi_agent import AgentStep, allowed_actions
from flowrl.envs.remote.hosted import LocalEnvs
from flowrl.envs.remote.multi_agent_host import MultiAgentEnvHost
from flowrl.errors import ConfigError
from flowrl.policies.roster import Roster, match_by_name, random_script
from flowrl.rollout.episodes import Episode, total_reward
from flowrl.runs.export.exported import ExportedPolicy, load_policy, policy_entry
from flowrl.runs.saving.checkpoint import Checkpoint
from flowrl.trees import Tree

RANDOM = "random"


class MultiAgentEvaluation:
    """Plays with a checkpoint's policies. Against an opponent, the policy plays each agent in turn."""

    def __init__(self, checkpoint: Checkpoint, factory: EnvFactory, given: argparse.Namespace, film: Film) -> None:
        self._checkpoint, self._factory, self._given, self._film = checkpoint, factory, given, film
        self._saved = checkpoint.summary["policies"]
        self._rng = np.random.default_rng(given.seed)
        self._agents = list(factory.agent_spaces or ())
        self._own = None if given.opponent is None else given.policy or policy_entry(checkpoint, None)["name"]
        self._in_training = {agent: name for name, entry in self._saved.items() for agent in entry["agents"]}
        self._trainable = _trainable(checkpoint)
        self._policy = functools.cache(self._load)  # Each agent has a memory of its own.
        self._envs = LocalEnvs(
            "eval", functools.partial(MultiAgentEnvHost, factory, given.info_keys, "eval", 0), 1, None
        )

    def play_all(self, params: Mapping[str, object]) -> list[tuple[Episode, bool]]:
        """Each episode, and whether it ended by itself."""
        with self._envs:
            self._envs.set_params(params)
            return [self._play(number) for number in range(self._given.episodes)]

    def _play(self, number: int) -> tuple[Episode, bool]:
        self._envs.reset(episode_seed(self._given.seed, number))
        returns: dict[Agent, float] = {}
        info: dict[str, object] = {}
        length = 0
        while True:
            turn, actions = self._envs.collect()[0], {}
            self._film(None)
            info |= turn.info
            for step in turn.steps:
                policy = self._policy(self._match(number, step.agent), step.agent)
                if step.agent not in returns and policy is not None:
                    policy.reset()
                check_finite(self._factory.label, "reward", step.reward)
                returns[step.agent] = returns.get(step.agent, 0.0) + step.reward
                if not (step.terminated or step.truncated):
                    actions[step.agent] = self._act(policy, step)
            if turn.over or length == self._given.max_episode_steps:
                seats = tuple((str(agent), self._match(number, agent), own) for agent, own in returns.items())
                total = total_reward([(own, name in self._trainable) for _, name, own in seats])
                return Episode(total, length, info=info if turn.over else {}, seats=seats), turn.over
            self._envs.step(0, actions)
            length += 1

    def _act(self, policy: ExportedPolicy | None, step: AgentStep) -> Tree:
        check_finite(self._factory.label, "obs", step.obs)
        if policy is None:
            space = self._factory.own_spaces_of(step.agent).action_space
            return random_script(step.obs, allowed_actions(step), space, self._rng)
        return policy.act(step.obs, sample=self._given.sample, mask=step.mask, reward=step.reward)

    def _match(self, number: int, agent: Agent) -> str:
        """The name of an agent's policy, in the episode of that number."""
        if self._own is not None:
            return str(self._own if agent == self._agents[number % len(self._agents)] else self._given.opponent)
        if name := self._given.policy or self._in_training.get(str(agent)):
            return str(name)
        if not self._in_training:
            return str(policy_entry(self._checkpoint, None)["name"])
        if agent not in self._agents:  # The env did not announce it, so it goes by its name, as in training.
            roster = Roster(trainable=tuple(dict.fromkeys(self._in_training.values())), frozen=tuple(self._saved))
            with contextlib.suppress(ConfigError):
                return match_by_name([agent], self._rng, roster)[agent]
        raise ConfigError(
            f"the run has no saved policy for {agent!r}, as when a script played it; "
            f"choose with --policy and --opponent among {', '.join([*self._saved, RANDOM])}"
        )

    def _load(self, name: str, agent: Agent) -> ExportedPolicy | None:
        if name == RANDOM and name not in self._saved:
            return None
        file = self._checkpoint.path / policy_entry(self._checkpoint, name)["file"]
        policy = load_policy(file, seed=derive_seed(self._given.seed, name, str(agent)))
        if (spaces := self._factory.own_spaces_of(agent)) != (policy.observation_space, policy.action_space):
            raise ConfigError(f"{name!r} does not fit the agent {agent!r}, which has {spaces}")
        return policy


def count_outcomes(episodes: Sequence[Episode], factory: EnvFactory) -> tuple[list[Episode], dict[str, int]]:
    """Episodes against an opponent, with the return of the policy's own agent, and its wins, draws and losses."""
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
