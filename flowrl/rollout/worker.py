"""What lives on each rollout actor."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch, Origin
from flowrl.dataflow.context import derive_seed
from flowrl.envs.factory import EnvFactory
from flowrl.policies.moments import Moments
from flowrl.policies.policy import Policy
from flowrl.policies.weights import Weights
from flowrl.rollout.acting import Actor
from flowrl.rollout.episodes import Episode
from flowrl.rollout.sampler import Sampler

ENV_STEPS_KEY = "env_steps"
ENV_PARAMS_KEY = "env_params"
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

    def __call__(self, index: int, restart: int) -> RolloutWorker:
        return RolloutWorker(self, index, restart)


class Fragment(NamedTuple):
    """A batch, and what the worker learned in making it."""

    batch: Batch
    episodes: list[Episode]
    moments: dict[str, Moments]
    levels: NDArray[np.float32]


class RolloutWorker:
    """Some envs and a policy. It knows nothing of Ray."""

    def __init__(self, spec: WorkerSpec, index: int, restart: int) -> None:
        self._spec = spec
        self._index = index
        self._restart = restart
        self._weights: Weights | None = None
        self._env_steps = 0
        self._resets = 0
        self._discounted = np.zeros(spec.num_envs)
        actor = Actor(spec.policy, spec.num_envs, self._seed("actions"))
        self._sampler = Sampler(spec.env.make(spec.num_envs), actor, index, spec.info_keys)
        try:
            actor.warm_up(self._sampler.obs)
        except BaseException:
            self.close()
            raise

    def receive(self, key: str, value: Any) -> None:
        if key == self._spec.policy.weights_key:
            self._weights = value
        elif key == ENV_STEPS_KEY:
            self._env_steps = value
        elif key == ENV_PARAMS_KEY:
            self._set_env_params(value)

    def exploration_levels(self) -> NDArray[np.float32]:
        """How much each env explores now: its epsilon, say."""
        spec = self._spec
        return spec.policy.exploration.levels(
            env_steps=self._env_steps, worker=self._index, num_workers=spec.num_workers, num_envs=spec.num_envs
        )

    def sample(self, length: int) -> Fragment:
        """Steps the envs for `length` rows, exploring."""
        sampler, levels = self._sampler, self.exploration_levels()
        if not self._resets:  # Only now, so that env parameters from the first request apply to it.
            self._reset()
        sampler.actor.load(self._weights, levels)
        version = 0 if self._weights is None else self._weights.version
        origin = Origin(self._index, self._restart, range(self._spec.num_envs), sampler.rows_made, version)
        fields, episodes = sampler.sample(length)
        env_steps = int(np.count_nonzero(fields["valid"]))
        batch = Batch.unchecked(fields, self._spec.policy.name, (origin,), env_steps=env_steps)
        return Fragment(batch, episodes, self._moments(batch), levels)

    def evaluate(self, quotas: list[int], greedy: bool, max_episode_steps: int) -> list[Episode]:
        """Runs each env's first `quotas[env]` episodes from a reset, so that short ones are not favoured."""
        sampler, wanted = self._sampler, np.array(quotas)
        self._reset()
        sampler.actor.load(self._weights, self.exploration_levels())
        kept = []
        while wanted.any():
            for episode in sampler.sample(EVALUATION_FRAGMENT, greedy=greedy)[1]:
                if wanted[episode.env]:
                    wanted[episode.env] -= 1
                    kept.append(episode)
            tracker = sampler.tracker
            if (endless := np.flatnonzero((wanted > 0) & (tracker.lengths >= max_episode_steps))).size:
                logging.getLogger("flowrl").warning(
                    "an evaluation episode was cut off after %d steps", tracker.lengths.max()
                )
                for env in endless.tolist():
                    kept.append(Episode(float(tracker.returns[env]), int(tracker.lengths[env]), self._index, env))
                wanted[endless] -= 1
                self._reset()
        return kept

    def close(self) -> None:
        self._sampler.env.close()

    def _reset(self) -> None:
        self._sampler.reset(self._seed("envs", self._resets) // 4)  # Some envs need seed + index to fit an int32.
        self._resets += 1

    def _seed(self, *use: str | int) -> int:
        return derive_seed(self._spec.seed, self._spec.group, self._index, self._restart, *use)

    def _set_env_params(self, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            self._sampler.env.set_attribute(name, value)

    def _moments(self, batch: Batch) -> dict[str, Moments]:
        policy, moments = self._spec.policy, {}
        if "obs" in policy.moments:
            moments["obs"] = Moments.of(batch.obs[:-1][batch.valid])
        if policy.normalize_rewards_gamma is not None:
            carried = np.where(batch.valid, policy.normalize_rewards_gamma, 1.0) * ~batch.is_first[:-1]
            returns = batch.reward.astype(np.float64)
            for row, factor in zip(returns, carried, strict=True):
                row += factor * self._discounted
                self._discounted = row
            moments["return"] = Moments.of(returns[batch.valid])
        return moments
