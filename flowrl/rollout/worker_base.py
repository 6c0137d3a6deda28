"""What all rollout workers share: seeds, published values, remote envs and evaluation."""

from __future__ import annotations

import abc
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.context import derive_seed
from flowrl.envs.factory import EnvFactory
from flowrl.envs.remote.actors import EnvActors, RemoteEnvs
from flowrl.envs.restarts import EnvRestarts
from flowrl.policies.exploration import Exploration
from flowrl.policies.roster import Match
from flowrl.rollout.episodes import Episode

logger = logging.getLogger("flowrl")

ENV_STEPS_KEY = "env_steps"
ENV_PARAMS_KEY = "env_params"
RESUMES_KEY = "resumes"
EVALUATION_FRAGMENT = 16
"""Rows between an evaluation's looks at whether it has its episodes."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """Everything that a worker is made from."""

    group: str
    env: EnvFactory
    policy: Any
    """A `Policy`, or a store's handle."""
    match: Match | None
    columns: int
    num_workers: int
    num_envs: int
    seed: int
    info_keys: tuple[str, ...]
    clip_rewards: bool
    remote_envs: RemoteEnvs | None
    env_executor: Executor
    restart_on_error: bool
    max_restarts: int


class Worker(abc.ABC):
    """Subclasses have the envs and act in them."""

    def __init__(self, spec: WorkerSpec, index: int, restart: int) -> None:
        self._spec = spec
        self._index = index
        self._restart = restart
        self._label = f"{spec.group}[{index}]"
        self._env_steps = 0
        self._resumes = 0
        self._resets = 0
        self._env_restarts = EnvRestarts(self._label, spec.max_restarts, lambda n: self._env_seed("restarted envs", n))
        self._reported_restarts = 0
        self._env_params: dict[str, Any] = {}
        self._has_cut_off = False

    def receive(self, key: str, value: Any) -> None:
        if key == ENV_STEPS_KEY:
            self._env_steps = value
        elif key == ENV_PARAMS_KEY:
            self._env_params = value
            self._set_env_params(value)
        elif key == RESUMES_KEY:
            self._resumes = value
            self._reseed()

    def exploration_levels(self) -> NDArray[np.float32]:
        """How much each env explores now: its epsilon, say."""
        return self._levels(self._spec.policy.exploration)

    def take_counts(self) -> dict[str, int]:
        """What to add to the run's counters since the last call."""
        restarts, self._reported_restarts = self._env_restarts.count - self._reported_restarts, self._env_restarts.count
        return {"env_restarts": restarts} if restarts else {}

    def evaluate(self, quotas: list[int], greedy: bool, max_episode_steps: int) -> list[Episode]:
        """Runs each env's first `quotas[env]` episodes from a reset, so that short ones are not favoured."""
        wanted = np.array(quotas)
        self._load()
        if not (params := self._spec.env.evaluation_params).keys() <= self._env_params.keys():
            self.receive(ENV_PARAMS_KEY, {**params, **self._env_params})
        kept = []
        while wanted.any():
            # An env that is cut off sits out until the others are through, since a reset would cut theirs too.
            self._reset()
            playing, lengths = wanted > 0, np.zeros_like(wanted)
            while playing.any():
                steps = min(EVALUATION_FRAGMENT, max_episode_steps - int(lengths[playing].max()))
                episodes, returns, lengths = self._play(steps, greedy)
                for episode in episodes:
                    if playing[episode.env]:
                        kept.append(episode)
                        wanted[episode.env] -= 1
                        playing[episode.env] = wanted[episode.env] > 0
                for env in np.flatnonzero(playing & (lengths >= max_episode_steps)).tolist():
                    if not self._has_cut_off:
                        logger.warning("an evaluation episode was cut off after %d steps", lengths[env])
                    self._has_cut_off = True
                    kept.append(Episode(float(returns[env]), int(lengths[env]), self._index, env, {}, self._seats(env)))
                    wanted[env] -= 1
                    playing[env] = False
        return kept

    def _seats(self, env: int) -> tuple[tuple[str, str, float], ...]:
        """`Episode.seats` for the episode that an env is playing."""
        return ()

    @abc.abstractmethod
    def _load(self) -> None:
        """Takes up a request's weights and exploration levels."""

    @abc.abstractmethod
    def _play(self, steps: int, greedy: bool) -> tuple[list[Episode], Any, Any]:
        """The episodes that end within some steps, and each env's return and length so far."""

    @abc.abstractmethod
    def _reset_envs(self, seed: int) -> None: ...

    @abc.abstractmethod
    def _set_env_params(self, params: Any) -> None: ...

    @abc.abstractmethod
    def _reseed(self) -> None:
        """Starts the random numbers of acting afresh, after a resume."""

    def _levels(self, exploration: Exploration) -> NDArray[np.float32]:
        spec = self._spec
        return exploration.levels(
            env_steps=self._env_steps, worker=self._index, num_workers=spec.num_workers, num_envs=spec.num_envs
        )

    def _env_actors(self, host: Callable[..., Any]) -> EnvActors:
        spec = self._spec
        assert spec.remote_envs is not None
        return EnvActors(
            f"{self._label}.envs",
            spec.env,
            spec.remote_envs,
            host=host,
            worker=self._index,
            count=spec.num_envs,
            executor=spec.env_executor,
            info_keys=spec.info_keys,
            seed=self._seed("arrivals"),
            env_restarts=self._env_restarts,
            restart_on_error=spec.restart_on_error,
            max_restarts=spec.max_restarts,
        )

    def _reset(self) -> None:
        self._reset_envs(self._env_seed("envs", self._resets))
        self._resets += 1

    def _env_seed(self, *use: str | int) -> int:
        return self._seed(*use) // 4  # Some envs need seed + index to fit an int32.

    def _seed(self, *use: str | int) -> int:
        resumed = ("resume", self._resumes) if self._resumes else ()
        return derive_seed(self._spec.seed, self._spec.group, self._index, self._restart, *use, *resumed)
