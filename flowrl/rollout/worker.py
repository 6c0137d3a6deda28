"""What lives on each rollout actor."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch, Origin
from flowrl.dataflow.context import derive_seed
from flowrl.dataflow.executor import Executor
from flowrl.envs.factory import EnvFactory
from flowrl.envs.remote import EnvActors, RemoteEnvs
from flowrl.envs.restarts import EnvRestarts
from flowrl.policies.moments import Moments
from flowrl.policies.policy import Policy
from flowrl.policies.weights import Weights
from flowrl.rollout.acting import Actor
from flowrl.rollout.episodes import Episode
from flowrl.rollout.remote_sampler import RemoteSampler
from flowrl.rollout.sampler import Sampler
from flowrl.trees import named_leaves

logger = logging.getLogger("flowrl")

ENV_STEPS_KEY = "env_steps"
ENV_PARAMS_KEY = "env_params"
RESUMES_KEY = "resumes"
EVALUATION_FRAGMENT = 16
"""Rows between an evaluation's looks at whether it has its episodes."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """Everything that a worker is made from. Calling it makes one."""

    group: str
    env: EnvFactory
    policy: Policy
    num_workers: int
    num_envs: int
    seed: int
    info_keys: tuple[str, ...]
    clip_rewards: bool
    remote_envs: RemoteEnvs | None
    env_executor: Executor
    restart_on_error: bool
    max_restarts: int

    def __call__(self, index: int, restart: int) -> RolloutWorker:
        return RolloutWorker(self, index, restart)


class Fragment(NamedTuple):
    """A batch, and what the worker learned in making it.

    Attributes:
        counts: What to add to the run's counters, such as `env_restarts`.
    """

    batch: Batch
    episodes: list[Episode]
    moments: dict[str, Moments]
    levels: NDArray[np.float32]
    counts: dict[str, int]


class RolloutWorker:
    """Some envs and a policy. It knows nothing of Ray."""

    def __init__(self, spec: WorkerSpec, index: int, restart: int) -> None:
        self._spec = spec
        self._index = index
        self._restart = restart
        self._weights: Weights | None = None
        self._env_steps = 0
        self._resumes = 0
        self._resets = 0
        self._discounted = np.zeros(spec.num_envs)
        label = f"{spec.group}[{index}]"
        self._env_restarts = EnvRestarts(label, spec.max_restarts, lambda n: self._env_seed("restarted envs", n))
        self._reported_restarts = 0
        self._actor = Actor(spec.policy, spec.num_envs, self._seed("actions"))
        self._sampler = self._make_sampler(label)
        try:
            self._sampler.warm_up()
        except BaseException:
            self.close()
            raise

    def receive(self, key: str, value: Any) -> None:
        if key == self._spec.policy.weights_key:
            self._weights = value
        elif key == ENV_STEPS_KEY:
            self._env_steps = value
        elif key == ENV_PARAMS_KEY:
            self._sampler.set_env_params(value)
        elif key == RESUMES_KEY:
            self._resumes = value
            self._actor.seed_noise(self._seed("actions"))

    def exploration_levels(self) -> NDArray[np.float32]:
        """How much each env explores now: its epsilon, say."""
        spec = self._spec
        return spec.policy.exploration.levels(
            env_steps=self._env_steps, worker=self._index, num_workers=spec.num_workers, num_envs=spec.num_envs
        )

    def sample(self, length: int) -> Fragment:
        """Steps the envs for `length` rows, exploring."""
        levels, first_row = self.exploration_levels(), self._sampler.rows_made
        if not self._resets:  # Only now, so that env parameters from the first request apply to it.
            self._reset()
        self._actor.load(self._weights, levels)
        fields, episodes, version = self._sampler.sample(length)
        if self._spec.clip_rewards:
            fields["reward"] = np.clip(fields["reward"], -1, 1)
        origin = Origin(self._index, self._restart, range(self._spec.num_envs), first_row, version)
        env_steps = int(np.count_nonzero(fields["valid"]))
        batch = Batch.unchecked(fields, self._spec.policy.name, (origin,), env_steps=env_steps)
        restarts, self._reported_restarts = self._env_restarts.count - self._reported_restarts, self._env_restarts.count
        return Fragment(batch, episodes, self._moments(batch), levels, {"env_restarts": restarts} if restarts else {})

    def evaluate(self, quotas: list[int], greedy: bool, max_episode_steps: int) -> list[Episode]:
        """Runs each env's first `quotas[env]` episodes from a reset, so that short ones are not favoured."""
        sampler, wanted = self._sampler, np.array(quotas)
        self._actor.load(self._weights, self.exploration_levels())
        kept = []
        while wanted.any():
            # An env that is cut off sits out until the others are through, since a reset would cut theirs too.
            self._reset()
            playing = wanted > 0
            while playing.any():
                for episode in sampler.sample(EVALUATION_FRAGMENT, greedy=greedy).episodes:
                    if playing[episode.env]:
                        kept.append(episode)
                        wanted[episode.env] -= 1
                        playing[episode.env] = wanted[episode.env] > 0
                returns, lengths = sampler.tracker.returns, sampler.tracker.lengths
                for env in np.flatnonzero(playing & (lengths >= max_episode_steps)).tolist():
                    logger.warning("an evaluation episode was cut off after %d steps", lengths[env])
                    kept.append(Episode(float(returns[env]), int(lengths[env]), self._index, env))
                    wanted[env] -= 1
                    playing[env] = False
        return kept

    def close(self) -> None:
        self._sampler.close()

    def _make_sampler(self, label: str) -> Sampler | RemoteSampler:
        spec = self._spec
        if spec.remote_envs is None:
            restarts = self._env_restarts if spec.restart_on_error else None
            env = spec.env.make(spec.num_envs, worker_index=self._index, restarts=restarts)
            return Sampler(env, self._actor, self._index, spec.info_keys)
        envs = EnvActors(
            f"{label}.envs",
            spec.env,
            spec.remote_envs,
            worker=self._index,
            count=spec.num_envs,
            executor=spec.env_executor,
            info_keys=spec.info_keys,
            seed=self._seed("arrivals"),
            env_restarts=self._env_restarts,
            restart_on_error=spec.restart_on_error,
            max_restarts=spec.max_restarts,
        )
        return RemoteSampler(envs, spec.policy.spaces, self._actor, self._index)

    def _reset(self) -> None:
        self._sampler.reset(self._env_seed("envs", self._resets))
        self._resets += 1

    def _env_seed(self, *use: str | int) -> int:
        return self._seed(*use) // 4  # Some envs need seed + index to fit an int32.

    def _seed(self, *use: str | int) -> int:
        resumed = ("resume", self._resumes) if self._resumes else ()
        return derive_seed(self._spec.seed, self._spec.group, self._index, self._restart, *use, *resumed)

    def _moments(self, batch: Batch) -> dict[str, Moments]:
        policy, moments = self._spec.policy, {}
        for name, leaf in named_leaves(batch.obs, "obs"):
            if name in policy.moments:
                moments[name] = Moments.of(leaf[:-1][batch.valid])
        if policy.normalize_rewards_gamma is not None:
            carried = np.where(batch.valid, policy.normalize_rewards_gamma, 1.0) * ~batch.is_first[:-1]
            returns = batch.reward.astype(np.float64)
            for row, factor in zip(returns, carried, strict=True):
                row += factor * self._discounted
                self._discounted = row
            moments["return"] = Moments.of(returns[batch.valid])
        return moments
