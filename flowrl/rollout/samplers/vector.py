"""Steps a worker's own envs with its policy, and lays the steps out as fragments."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowrl.envs.layout import Array
from flowrl.envs.masks import Choices
from flowrl.envs.vector import VectorEnv
from flowrl.errors import ConfigError
from flowrl.rollout.acting import Actor
from flowrl.rollout.episodes import Episode, EpisodeTracker
from flowrl.rollout.samplers.relayout import Seen, insert_final_rows
from flowrl.rollout.samplers.rows import Rows, Sampled
from flowrl.trees import map_leaves


class VectorSampler:
    """Makes consecutive fragments: each one's first observation is the last of the one before."""

    def __init__(self, env: VectorEnv, actor: Actor, worker: int, info_keys: Sequence[str]) -> None:
        self.rows_made = 0
        self._env = env
        self._actor = actor
        self._worker = worker
        self._info_keys = info_keys
        self._choices = Choices(env.observation_space, env.action_space)
        self._obs = env.layout.zeros(env.count)

    def warm_up(self) -> None:
        self._actor.warm_up(self._env.layout.view(self._obs))

    def set_env_params(self, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            self._env.set_attribute(name, value)

    def reset(self, seed: int) -> None:
        """Begins a new episode in every env."""
        self._env.reset(seed, self._obs)
        self.tracker = EpisodeTracker(self._worker, self._env.count)
        self._is_first = np.ones(self._env.count, bool)
        self._ended = np.zeros(self._env.count, bool)  # The next row of these columns is filler.
        self._last_row = Seen(self._obs.copy(), copy.copy(self._env.masks.current))

    def play(self, steps: int, *, greedy: bool) -> list[Episode]:
        """The episodes that end within at most that many steps of each env."""
        return self.sample(max(steps, 2) if self._env.resets_at_once else steps, greedy=greedy, most=steps).episodes

    def sample(self, length: int, *, greedy: bool = False, most: float = math.inf) -> Sampled:
        """A fragment of `length` rows, in which envs that reset at once take no more than `most` steps."""
        rows = Rows(length, self._env.layout, self._obs, self._env.masks.current, self._is_first)
        chosen: list[dict[str, Any]] = []
        try:
            if self._env.resets_at_once:
                self._fill_resetting_at_once(rows, chosen, greedy, most)
            else:
                self._fill(rows, chosen, greedy)
        except Exception:
            rows.chosen = _stacked(chosen)
            rows.check_finite(self._worker, self.rows_made)  # A NaN may be why a later step raised.
            raise
        rows.check_finite(self._worker, self.rows_made)
        ended = rows.terminated | rows.truncated
        episodes = self.tracker.update(rows.reward, ended, rows.valid, rows.restarted)
        self._ended = ended[-1]
        self.rows_made += length
        return Sampled(rows.fields(), episodes, self._actor.version)

    def close(self) -> None:
        self._env.close()

    def _fill(self, rows: Rows, chosen: list[dict[str, Any]], greedy: bool) -> None:
        """For envs that reset on the step after an episode's end: a row for each step."""
        ended = self._ended
        for t in range(len(rows.reward)):
            rows.is_first[t + 1] = ended
            # A step that only resets its env ends nothing, though some envs leave their flags set.
            ended = self._step(rows, t, chosen, greedy, idle=ended) > ended
            if self._info_keys:
                self._keep_infos(ended)
        self._obs, self._is_first = rows.obs[-1].copy(), rows.is_first[-1].copy()
        rows.chosen, rows.valid = _stacked(chosen), ~rows.is_first[1:]
        for values in (rows.reward, rows.terminated, rows.truncated):
            values[rows.is_first[1:]] = 0

    def _fill_resetting_at_once(self, rows: Rows, chosen: list[dict[str, Any]], greedy: bool, most: float) -> None:
        """For the others: an episode's end takes two rows, so it steps until some column is full."""
        length = len(rows.reward)
        if length < 2:
            raise ConfigError("an env that resets in the step that ends an episode needs fragment_length >= 2")
        env, finals, nobody = self._env, [], np.zeros_like(self._ended)
        used, t = self._ended.astype(np.int64), 0
        while used.max() < length and t < most:
            ended = self._step(rows, t, chosen, greedy, idle=nobody)
            t += 1
            rows.is_first[t] |= ended
            used += 1 + ended
            for index in np.flatnonzero(ended).tolist():
                finals.append(Seen(env.final_obs(index), None if rows.mask is None else env.final_mask(index)))
            if self._info_keys:
                self._keep_infos(ended)
        self._obs, self._is_first = rows.obs[t].copy(), rows.is_first[t].copy()
        rows.chosen = _stacked(chosen)
        insert_final_rows(rows, t, self._ended, self._last_row, finals)
        self._last_row = Seen(rows.obs[-1], None if rows.mask is None else rows.mask[-1])

    def _step(self, rows: Rows, t: int, chosen: list[dict[str, Any]], greedy: bool, idle: Array) -> Array:
        """Acts on row t, and steps the envs, of which the `idle` only reset. Returns which flagged an end."""
        env, actor = self._env, self._actor
        obs, mask = env.layout.view(rows.obs[t]), None if rows.mask is None else rows.mask[t]
        if mask is not None or self._choices.in_observation:
            self._choices.check(obs, mask, ~idle, self._worker, self.rows_made + t)
        chosen.append(row := actor.act(obs, rows.is_first[t], greedy=greedy, mask=mask))
        terminated, truncated = rows.terminated[t], rows.truncated[t]
        rows.reward[t], terminated[:], truncated[:] = env.step(actor.decode(row["action"]), rows.obs[t + 1])
        if rows.mask is not None:
            rows.mask[t + 1] = env.masks.current
        for index in env.restarted:
            rows.restarted[t, index] = rows.is_first[t + 1, index] = True
        ended: Array = terminated | truncated
        return ended

    def _keep_infos(self, ended: Array) -> None:
        for index in np.flatnonzero(ended).tolist():
            self.tracker.infos[index].append(self._env.final_info(index, self._info_keys))


def _stacked(chosen: list[dict[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = map_leaves(lambda *steps: np.array(steps), *chosen) if chosen else {}
    return fields
