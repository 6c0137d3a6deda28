"""What lives on each rollout actor whose envs have many agents."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch
from flowrl.envs.remote.multi_agent_host import LocalMultiAgentEnvs, MultiAgentEnvHost
from flowrl.policies.moments import Moments
from flowrl.policies.roster import LISTING_PREFIX, MATCH_DATA_KEY, PolicySet
from flowrl.rollout.episodes import Episode
from flowrl.rollout.samplers.agents import KindActor
from flowrl.rollout.samplers.columns import Columns
from flowrl.rollout.samplers.multi_agent import MultiAgentSampler
from flowrl.rollout.samplers.policy_cache import PolicyCache
from flowrl.rollout.worker_base import Worker, WorkerSpec


class Fragments(NamedTuple):
    """What one request gave: as many fragments as were completed, each of one policy."""

    batches: list[Batch]
    env_steps: int
    episodes: list[Episode]
    messages: list[tuple[str, dict[str, Moments]]]
    levels: NDArray[np.float32]
    counts: dict[str, int]


class GameWorker(Worker):
    """Some multi-agent envs, and the policies of a store. It knows nothing of Ray."""

    def __init__(self, spec: WorkerSpec, index: int, restart: int) -> None:
        super().__init__(spec, index, restart)
        cast: PolicySet = spec.policy
        self._players = PolicyCache(cast, spec.match or cast.match, lambda: self._seed("matches"))
        self._envs: Any
        if spec.remote_envs is None:
            make = functools.partial(
                MultiAgentEnvHost, spec.env, spec.info_keys, f"{self._label}.envs", index, restart=0
            )
            self._envs = LocalMultiAgentEnvs(make, spec.num_envs, self._env_restarts if spec.restart_on_error else None)
        else:
            self._envs = self._env_actors(MultiAgentEnvHost)
        try:
            if spec.remote_envs is not None:
                self._envs.acquire()
            # In a turn-based env, only one agent acts at a time.
            rows = max(spec.num_envs, spec.columns) if spec.env.steps_per_round == 1 else spec.num_envs
            self._actors = {
                name: KindActor(kind, spec.env, rows, self._seed("actions", name)) for name, kind in cast.kinds.items()
            }
            if spec.remote_envs is not None:
                self._envs.wait_until_ready()
        except BaseException:
            self.close()
            raise
        self._sampler = MultiAgentSampler(
            self._envs,
            spec.env,
            self._players,
            self._actors,
            make_lanes=lambda name, actor: Columns(name, actor.kind, index, restart),
            worker=index,
            clip_rewards=spec.clip_rewards,
        )

    def receive(self, key: str, value: Any) -> None:
        if key.startswith(LISTING_PREFIX):
            name = key.removeprefix(LISTING_PREFIX)
            self._players.set_listing(name, value)
            if value is None:
                self._sampler.lanes.pop(name, None)
        elif key == MATCH_DATA_KEY:
            self._players.set_data(value)
        else:
            super().receive(key, value)

    def sample(self, length: int) -> Fragments:
        """Plays long enough for each agent to take `length` turns, exploring."""
        spec, sampler = self._spec, self._sampler
        if not self._resets:  # Only now, so that env parameters from the first request apply to it.
            self._reset()
        self._load()
        env_steps, agent_steps = sampler.env_steps, sampler.agent_steps
        episodes = sampler.play(length * spec.env.steps_per_round, greedy=False, record=True)
        touched, sampler.touched = [name for name in sampler.touched if name in sampler.lanes], {}
        made = [one for name in touched for one in sampler.lanes[name].fragments(length, spec.columns)]
        counts = {**self.take_counts(), "agent_steps": sampler.agent_steps - agent_steps}
        moments = [(batch.policy, own) for batch, own in made if own]
        batches = [batch for batch, _ in made]
        return Fragments(batches, sampler.env_steps - env_steps, episodes, moments, self.exploration_levels(), counts)

    def take_counts(self) -> dict[str, int]:
        counts = {**super().take_counts(), **self._players.counts}
        self._players.counts.clear()
        return counts

    def cached(self) -> list[str]:
        """The policies whose weights it holds, least recently used first."""
        return self._players.cached()

    def weights(self, name: str) -> dict[str, Any]:
        """The parameters that it plays a policy with."""
        return {
            path: np.asarray(leaf)
            for path, leaf in self._players.load(name, self._players.listings[name]).params.items()
        }

    def close(self) -> None:
        if self._spec.remote_envs is None:
            self._envs.close()
        elif self._envs.running:
            self._envs.release()

    def _load(self) -> None:
        for actor in self._actors.values():
            actor.levels = self._levels(actor.kind.exploration)

    def _reseed(self) -> None:
        self._players.reseed()
        for name, actor in self._actors.items():
            actor.actor.seed_noise(self._seed("actions", name))

    def _set_env_params(self, params: Any) -> None:
        self._envs.set_params(params)

    def _reset_envs(self, seed: int) -> None:
        self._sampler.reset(seed)

    def _seats(self, env: int) -> tuple[tuple[str, str, float], ...]:
        return self._sampler.seats(env)

    def _play(self, steps: int, greedy: bool) -> tuple[list[Episode], Any, Any]:
        return self._sampler.play(steps, greedy=greedy, record=False), *self._sampler.running()
