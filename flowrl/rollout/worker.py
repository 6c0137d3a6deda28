"""What lives on each rollout actor whose envs have one agent."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch, Origin
from flowrl.envs.remote.host import EnvHost
from flowrl.policies.moments import Moments
from flowrl.policies.weights import Weights
from flowrl.rollout.acting import Actor
from flowrl.rollout.episodes import Episode
from flowrl.rollout.samplers.remote import RemoteSampler
from flowrl.rollout.samplers.vector import VectorSampler
from flowrl.rollout.worker_base import Worker, WorkerSpec
from flowrl.trees import named_leaves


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

    @property
    def batches(self) -> list[Batch]:
        return [self.batch]

    @property
    def messages(self) -> list[dict[str, Moments]]:
        """For the policy on the driver."""
        return [self.moments] if self.moments else []

    @property
    def env_steps(self) -> int:
        return self.batch.env_steps


class RolloutWorker(Worker):
    """Some envs and a policy. It knows nothing of Ray."""

    def __init__(self, spec: WorkerSpec, index: int, restart: int) -> None:
        super().__init__(spec, index, restart)
        self._weights: Weights | None = None
        self._discounted = np.zeros(spec.num_envs)
        self._actor = Actor(spec.policy, spec.num_envs, self._seed("actions"))
        self._sampler = self._make_sampler()
        try:
            self._sampler.warm_up()
        except BaseException:
            self.close()
            raise

    def receive(self, key: str, value: Any) -> None:
        if key == self._spec.policy.weights_key:
            self._weights = value
        else:
            super().receive(key, value)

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
        return Fragment(batch, episodes, self._moments(batch), levels, self.take_counts())

    def close(self) -> None:
        self._sampler.close()

    def _make_sampler(self) -> VectorSampler | RemoteSampler:
        spec = self._spec
        if spec.remote_envs is not None:
            return RemoteSampler(self._env_actors(EnvHost), spec.policy.spaces, self._actor, self._index)
        restarts = self._env_restarts if spec.restart_on_error else None
        env = spec.env.make(spec.num_envs, worker_index=self._index, restarts=restarts)
        return VectorSampler(env, self._actor, self._index, spec.info_keys)

    def _load(self) -> None:
        self._actor.load(self._weights, self.exploration_levels())

    def _play(self, steps: int, greedy: bool) -> tuple[list[Episode], Any, Any]:
        sampler = self._sampler
        return sampler.play(steps, greedy=greedy), sampler.tracker.returns, sampler.tracker.lengths

    def _reset_envs(self, seed: int) -> None:
        self._sampler.reset(seed)

    def _set_env_params(self, params: Any) -> None:
        self._sampler.set_env_params(params)

    def _reseed(self) -> None:
        self._actor.seed_noise(self._seed("actions"))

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
