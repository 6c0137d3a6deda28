"""Steps a worker's remote envs, each at its own pace, and lays the steps out as fragments."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np

from flowrl.envs.layout import Layout, take_rows
from flowrl.envs.remote.host import EnvHost, EnvReply
from flowrl.policies.functions import Fields
from flowrl.rollout.context import WorkerContext
from flowrl.rollout.samplers.rows import Rows
from flowrl.rollout.samplers.single_agent import SingleAgentSampler
from flowrl.rollout.single_policy import SinglePolicy
from flowrl.trees import Array, map_leaves


class RemoteSampler(SingleAgentSampler):
    """Makes consecutive fragments, in which each reply of an env is the next row of its own column.

    A fragment ends when its first column is full. Filler that repeats their current observation pads the
    others, and their steps in flight become the next fragment's first rows. The policy is always called for
    all columns, so that its shapes never change, and only the answers for the ready ones are used.
    """

    def __init__(self, context: WorkerContext, policy: SinglePolicy) -> None:
        super().__init__(context, policy)
        self._envs = context.hosted_envs(EnvHost)
        self._layout = Layout(policy.spaces.observation_space)
        self._obs = self._layout.zeros(self._count)
        self._mask: Array | None = None
        self._versions = np.zeros(self._count, np.int64)  # Of the weights behind each action in flight.

    def start(self) -> None:
        self._envs.acquire()
        self._policy.runner.warm_up(self._layout.view(self._obs), ready=np.ones(self._count, bool))
        self._envs.wait_until_ready()

    def reset(self, seed: int) -> None:
        super().reset(seed)
        self._envs.reset(seed)
        self._ready, self._is_final = np.zeros((2, self._count), bool)
        self._unseen = np.ones(self._count, bool)  # No fragment shows these yet, so a first observation takes no row.
        self._in_flight: Fields = {}

    def set_env_params(self, params: Mapping[str, object]) -> None:
        self._envs.set_params(params)

    def close(self) -> None:
        if self._envs.running:
            self._envs.release()

    def _fill(self, length: int, greedy: bool) -> Rows:
        rows = Rows(length, self._layout, self._obs, self._mask, self._is_first, self._context.spec.env.info_fields)
        used = np.zeros(self._count, np.int64)
        try:
            # With rows for only a few steps, the first full column may hold nothing but filler.
            while used.max() < length or (used.min() < length and not rows.valid.any()):
                self._act(self._ready & (used < length), used, greedy)
                self._write(rows, used, self._envs.collect())
        except Exception:
            rows.check_finite(self._context.index, self._rows_made)  # A NaN may be why a later step raised.
            raise
        for index, row in enumerate(used.tolist()):
            rows.obs[row:, index], rows.is_first[row:, index] = self._obs[index], self._is_first[index]
            if rows.mask is not None and self._mask is not None:
                rows.mask[row:, index] = self._mask[index]
        self._unseen[:] = False
        return rows

    def _act(self, ready: Array, used: Array, greedy: bool) -> None:
        """Chooses actions for the ready envs, and sends them off."""
        if not ready.any():
            return
        # Copies, because a compiled call may share memory with its arguments.
        obs, mask, first = self._layout.view(self._obs.copy()), copy.copy(self._mask), self._is_first.copy()
        if mask is not None or self._choices.in_observation:
            self._choices.check(obs, mask, ready & ~self._is_final, self._context.index, self._rows_made + used)
        runner, weights, levels = self._policy.runner, self._policy.loaded, self._policy.levels
        chosen, self._state = runner.act(
            weights, obs, levels=levels, greedy=greedy, mask=mask, state=self._state, is_first=first, ready=ready
        )
        actions = runner.decode(chosen["action"])
        for index in np.flatnonzero(ready).tolist():
            self._envs.step(index, take_rows(actions, slice(index, index + 1)))
        self._in_flight = self._in_flight or map_leaves(np.zeros_like, chosen)
        map_leaves(lambda kept, new: kept.__setitem__(ready, new[ready]), self._in_flight, chosen)
        self._versions[ready] = weights.version
        self._ready[ready] = False

    def _write(self, rows: Rows, used: Array, replies: Mapping[int, EnvReply]) -> None:
        """Adds a row for each reply, with what the policy chose when that step was sent."""
        stepped = []
        for index, reply in replies.items():
            self._obs[index], self._is_first[index], self._ready[index] = reply.obs, reply.is_first, True
            self._is_final[index] = reply.terminated or reply.truncated
            if reply.mask is not None:
                self._keep_mask(rows, 0 if self._unseen[index] else used[index] + 1, index, reply.mask)
            if self._unseen[index]:
                rows.obs[0, index], self._unseen[index] = reply.obs, False
                continue
            stepped.append(index)
            t = used[index]
            rows.obs[t + 1, index], rows.is_first[t + 1, index] = reply.obs, reply.is_first
            if reply.is_first:
                rows.restarted[t, index] = True  # After an episode's proper end, there is nothing to drop.
                continue
            rows.reward[t, index], rows.valid[t, index] = reply.reward, True
            rows.terminated[t, index], rows.truncated[t, index] = reply.terminated, reply.truncated
            rows.oldest_version = min(rows.oldest_version, int(self._versions[index]))
            if reply.packed_info is not None:
                rows.info[t, index] = reply.packed_info
            if reply.info is not None:
                self._tracker.infos[index].append(reply.info)
        if stepped:
            length, at = len(rows.reward), (used[stepped], stepped)
            rows.chosen = rows.chosen or map_leaves(
                lambda leaf: np.zeros((length, *leaf.shape), leaf.dtype), self._in_flight
            )
            map_leaves(lambda field, kept: field.__setitem__(at, kept[stepped]), rows.chosen, self._in_flight)
            used[stepped] += 1

    def _keep_mask(self, rows: Rows, row: int, index: int, mask: Array) -> None:
        if self._mask is None or rows.mask is None:  # Only a reply shows that the envs give masks.
            self._mask = np.ones((self._count, len(mask)), bool)
            rows.mask = np.ones((len(rows.obs), *self._mask.shape), bool)
        self._mask[index] = rows.mask[row, index] = mask
