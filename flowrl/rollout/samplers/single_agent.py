"""The base of samplers whose envs have one agent, so that each env is one column of every fragment."""

from __future__ import annotations

import abc

import numpy as np

from flowrl.batch import Batch, Origin
from flowrl.envs.masks import Choices
from flowrl.rollout.context import WorkerContext
from flowrl.rollout.episodes import Episode, EpisodeTracker
from flowrl.rollout.group import Fragments
from flowrl.rollout.sampler import Sampler
from flowrl.rollout.samplers.rows import Rows
from flowrl.rollout.single_policy import SinglePolicy
from flowrl.trees import Tree


class SingleAgentSampler(Sampler):
    """Makes fragments and episodes of the rows that a subclass fills."""

    def __init__(self, context: WorkerContext, policy: SinglePolicy) -> None:
        self._context, self._policy, self._count = context, policy, context.spec.num_envs
        self._choices = Choices(*policy.spaces)
        self._state: Tree = None  # The policy's recurrent state.
        self._rows_made = 0

    @abc.abstractmethod
    def _fill(self, length: int, greedy: bool) -> Rows:
        """Steps the envs for `length` rows, which begin with the last observations of the rows before."""

    def reset(self, seed: int) -> None:
        self._tracker = EpisodeTracker(self._context.index, self._count)
        self._is_first = np.ones(self._count, bool)

    def sample(self, length: int) -> Fragments:
        return self._record(self._fill(length, greedy=False))

    def play(self, steps: int, *, greedy: bool) -> list[Episode]:
        return self._record(self._fill(steps, greedy)).episodes

    def unfinished(self) -> list[Episode]:
        return self._tracker.unfinished()

    def _record(self, rows: Rows) -> Fragments:
        context = self._context
        rows.check_finite(context.index, self._rows_made)
        episodes = self._tracker.update(rows.reward, rows.terminated | rows.truncated, rows.valid, rows.restarted)
        version = min(rows.oldest_version, self._policy.loaded.version)
        origin = Origin(context.index, context.restart, range(self._count), self._rows_made, version)
        self._rows_made += len(rows.reward)
        steps = int(np.count_nonzero(rows.valid))
        batch = Batch.unchecked(rows.fields(), self._policy.name, (origin,), env_steps=steps)
        return Fragments([batch], steps, episodes)
