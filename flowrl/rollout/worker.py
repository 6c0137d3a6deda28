"""What lives on each rollout actor."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from flowrl.dataflow.resource import Payload
from flowrl.policies.policy import Policy
from flowrl.policies.weights import Params
from flowrl.rollout.context import WorkerContext, WorkerSpec
from flowrl.rollout.episodes import Episode
from flowrl.rollout.group import ENV_PARAMS_KEY, ENV_STEPS_KEY, RESUMES_KEY, Fragments
from flowrl.rollout.policy_cache import PolicyCache
from flowrl.rollout.sampler import Sampler
from flowrl.rollout.single_policy import SinglePolicy
from flowrl.trees import Array

logger = logging.getLogger("flowrl")

EVALUATION_FRAGMENT = 16
"""Rows between an evaluation's looks at whether it has its episodes."""

SamplerFactory: TypeAlias = Callable[[WorkerContext, SinglePolicy | PolicyCache], Sampler]
"""Makes a worker's sampler, on that worker."""


class Worker:
    """A sampler, and the policies that it acts with. It knows nothing of Ray."""

    def __init__(self, spec: WorkerSpec, make_sampler: SamplerFactory, index: int, restart: int) -> None:
        self._spec, policy = spec, spec.policy
        self._context = context = WorkerContext(spec, index, restart)
        self._policies = SinglePolicy(context, policy) if isinstance(policy, Policy) else PolicyCache(context, policy)
        self._sampler = make_sampler(context, self._policies)
        self._resets = self._reported_restarts = 0
        self._env_params: dict[str, object] = {}
        self._has_cut_off = False
        try:
            self._sampler.start()
        except BaseException:
            self.close()
            raise

    def receive(self, key: str, value: Payload) -> None:
        if key == ENV_STEPS_KEY:
            self._context.env_steps = value
        elif key == ENV_PARAMS_KEY:
            self._env_params = value
            self._sampler.set_env_params(value)
        elif key == RESUMES_KEY:
            self._context.resumes = value
            self._policies.reseed()
        else:
            self._policies.receive(key, value)

    def sample(self, length: int) -> Fragments:
        """Steps the envs, exploring, for fragments of `length` rows."""
        if not self._resets:  # Only now, so that env parameters from the first request apply to it.
            self._reset()
        levels = self._policies.begin_request()
        batches, env_steps, episodes, *_ = self._sampler.sample(length)
        messages = []
        for index, batch in enumerate(batches):
            if self._spec.clip_rewards:
                batches[index] = batch = batch.replace(reward=batch.reward.clip(-1, 1))
            if (message := self._policies.statistics(batch)) is not None:
                messages.append(message)
            if batch.reward.dtype != np.float32:
                batches[index] = batch.replace(reward=batch.reward.astype(np.float32))
        level = self._spec.policy.exploration.level_name
        metrics = {} if level is None else {level: float(levels.sum()) / levels.size}
        return Fragments(batches, env_steps, episodes, self._take_counts(), metrics, messages)

    def evaluate(self, quotas: list[int], greedy: bool, max_episode_steps: int) -> list[Episode]:
        """Runs each env's first `quotas[env]` episodes from a reset, so that short ones are not favoured."""
        self._policies.begin_request()
        if not (params := self._spec.env.evaluation_params).keys() <= self._env_params.keys():
            self.receive(ENV_PARAMS_KEY, {**params, **self._env_params})
        wanted, kept = np.array(quotas), []
        while wanted.any():
            # An env that is cut off sits out until the others are through, since a reset would cut theirs too.
            self._reset()
            playing, longest = wanted > 0, 0
            while playing.any():
                for episode in self._sampler.play(min(EVALUATION_FRAGMENT, max_episode_steps - longest), greedy=greedy):
                    if playing[episode.env]:
                        kept.append(episode)
                        wanted[episode.env] -= 1
                        playing[episode.env] = wanted[episode.env] > 0
                unfinished = [episode for episode in self._sampler.unfinished() if playing[episode.env]]
                for episode in unfinished:
                    if episode.length >= max_episode_steps:
                        if not self._has_cut_off:
                            logger.warning("an evaluation episode was cut off after %d steps", episode.length)
                        self._has_cut_off = True
                        kept.append(episode)
                        wanted[episode.env] -= 1
                        playing[episode.env] = False
                longest = max((episode.length for episode in unfinished if playing[episode.env]), default=0)
        return kept

    def exploration_levels(self) -> Array:
        """How much each env explores now: its epsilon, say."""
        return self._context.levels(self._spec.policy.exploration)

    def cached(self) -> list[str]:
        """With many agents, the policies whose weights it holds, least recently used first."""
        assert isinstance(self._policies, PolicyCache)
        return list(self._policies.entries)

    def weights(self, name: str) -> Params:
        """With many agents, the parameters that it plays a policy with."""
        assert isinstance(self._policies, PolicyCache)
        return dict(self._policies.load(name, self._policies.listings[name]).params)

    def close(self) -> None:
        self._sampler.close()

    def _reset(self) -> None:
        self._sampler.reset(self._context.env_seed("envs", self._resets))
        self._resets += 1

    def _take_counts(self) -> dict[str, int]:
        counts, restarts = dict(self._context.counts), self._context.env_restarts.count
        self._context.counts.clear()
        if restarts > self._reported_restarts:
            counts["env_restarts"], self._reported_restarts = restarts - self._reported_restarts, restarts
        return counts
