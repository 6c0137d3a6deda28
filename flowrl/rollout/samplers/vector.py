"""Steps a worker's own envs with its policy, and lays the steps out as fragments."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np

from flowrl.errors import ConfigError
from flowrl.policies.functions import Fields
from flowrl.rollout.context import WorkerContext
from flowrl.rollout.episodes import Episode
from flowrl.rollout.samplers.relayout import Seen, insert_final_rows
from flowrl.rollout.samplers.rows import Rows
from flowrl.rollout.samplers.single_agent import SingleAgentSampler
from flowrl.rollout.single_policy import SinglePolicy
from flowrl.trees import Array, map_leaves


class VectorSampler(SingleAgentSampler):
    """All envs step together, with one call of the policy."""

    def __init__(self, context: WorkerContext, policy: SinglePolicy) -> None:
        super().__init__(context, policy)
        spec = context.spec
        restarts = context.env_restarts if spec.restart_on_error else None
        self._env = spec.env.make(spec.num_envs, worker_index=context.index, restarts=restarts)
        self._info_keys, self._info_fields = spec.info_keys, spec.env.info_fields

    def start(self) -> None:
        self._obs = self._env.layout.zeros(self._count)
        self._policy.runner.warm_up(self._env.layout.view(self._obs))

    def reset(self, seed: int) -> None:
        super().reset(seed)
        self._env.reset(seed, self._obs)
        self._ended = np.zeros(self._count, bool)  # The next row of these columns is filler.
        self._last_row = Seen(self._obs.copy(), copy.copy(self._env.masks.current))

    def play(self, steps: int, *, greedy: bool) -> list[Episode]:
        length = max(steps, 2) if self._env.resets_at_once else steps
        return self._record(self._fill(length, greedy, most=steps)).episodes

    def set_env_params(self, params: Mapping[str, object]) -> None:
        for name, value in params.items():
            self._env.set_attribute(name, value)

    def close(self) -> None:
        self._env.close()

    def _fill(self, length: int, greedy: bool, most: int | None = None) -> Rows:
        """Envs that reset at once take no more than `most` steps."""
        rows = Rows(length, self._env.layout, self._obs, self._env.masks.current, self._is_first, self._info_fields)
        chosen: list[Fields] = []
        try:
            if self._env.resets_at_once:
                self._fill_resetting_at_once(rows, chosen, greedy, most or length)
            else:
                self._fill_resetting_later(rows, chosen, greedy)
        except Exception:
            rows.chosen = _stacked(chosen)
            rows.check_finite(self._context.index, self._rows_made)  # A NaN may be why a later step raised.
            raise
        self._ended = rows.terminated[-1] | rows.truncated[-1]
        return rows

    def _fill_resetting_later(self, rows: Rows, chosen: list[Fields], greedy: bool) -> None:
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

    def _fill_resetting_at_once(self, rows: Rows, chosen: list[Fields], greedy: bool, most: int) -> None:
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

    def _step(self, rows: Rows, t: int, chosen: list[Fields], greedy: bool, idle: Array) -> Array:
        """Acts on row t, and steps the envs, of which the `idle` only reset. Returns which flagged an end."""
        env, policy = self._env, self._policy
        obs, first, mask = env.layout.view(rows.obs[t]), rows.is_first[t], None if rows.mask is None else rows.mask[t]
        if mask is not None or self._choices.in_observation:
            self._choices.check(obs, mask, ~idle, self._context.index, self._rows_made + t)
        row, self._state = policy.runner.act(
            policy.loaded, obs, levels=policy.levels, greedy=greedy, mask=mask, state=self._state, is_first=first
        )
        chosen.append(row)
        terminated, truncated = rows.terminated[t], rows.truncated[t]
        rows.reward[t], terminated[:], truncated[:] = env.step(policy.runner.decode(row["action"]), rows.obs[t + 1])
        if rows.mask is not None:
            rows.mask[t + 1] = env.masks.current
        if env.infos is not None:
            rows.info[t] = env.infos.current
        for index in env.restarted:
            rows.restarted[t, index] = rows.is_first[t + 1, index] = True
        ended: Array = terminated | truncated
        return ended

    def _keep_infos(self, ended: Array) -> None:
        for index in np.flatnonzero(ended).tolist():
            self._tracker.infos[index].append(self._env.final_info(index, self._info_keys))


def _stacked(chosen: list[Fields]) -> Fields:
    fields: Fields = map_leaves(lambda *steps: np.array(steps), *chosen) if chosen else {}
    return fields
