"""Steps a worker's envs with its policy, and lays the steps out as fragments."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowrl.envs.vector import Array, VectorEnv
from flowrl.errors import NonFiniteError
from flowrl.rollout.acting import Actor
from flowrl.rollout.episodes import Episode, EpisodeTracker
from flowrl.rollout.relayout import insert_final_rows
from flowrl.trees import map_leaves, named_leaves


class Sampler:
    """Makes consecutive fragments: each one's first observation is the last of the one before."""

    def __init__(self, env: VectorEnv, actor: Actor, worker: int, info_keys: Sequence[str]) -> None:
        self.env = env
        self.actor = actor
        self.rows_made = 0
        self._worker = worker
        self._info_keys = info_keys
        space = env.observation_space
        self.obs: Array = np.zeros((env.count, *(space.shape or ())), space.dtype)

    def reset(self, seed: int) -> None:
        """Begins a new episode in every env."""
        self.env.reset(seed, self.obs)
        self.tracker = EpisodeTracker(self._worker, self.env.count)
        self._is_first = np.ones(self.env.count, bool)
        self._ended = np.zeros(self.env.count, bool)  # The next row of these columns is filler.
        self._final_obs = self.obs.copy()

    def sample(self, length: int, *, greedy: bool = False) -> tuple[dict[str, Any], list[Episode]]:
        """The fields of a fragment of `length` rows, and the episodes that ended in it."""
        fields = self._run(length, greedy=greedy)
        ended = fields["terminated"] | fields["truncated"]
        episodes = self.tracker.update(fields["reward"], ended, fields["valid"])
        fields["reward"] = fields["reward"].astype(np.float32)
        self._ended = ended[-1]
        self.rows_made += length
        return fields, episodes

    def _run(self, length: int, *, greedy: bool) -> dict[str, Any]:
        env, act, decode = self.env, self.actor.act, self.actor.model.decoder.decode
        if env.resets_at_once and length < 2:
            raise ValueError("an env that resets in the step that ends an episode needs fragment_length >= 2")
        obs = np.zeros((length + 1, *self.obs.shape), self.obs.dtype)
        reward = np.zeros((length, env.count))
        terminated, truncated = np.zeros((2, length, env.count), bool)
        is_first = np.zeros((length + 1, env.count), bool)
        obs[0], is_first[0] = self.obs, self._is_first
        ended = self._ended
        rows_used = ended.astype(np.int64)
        final_obs: list[Any] = []
        acted: list[dict[str, Any]] = []
        stepped = {"obs": obs, "reward": reward}
        steps = 0
        try:
            while steps < length and not (env.resets_at_once and rows_used.max() >= length):
                t = steps
                row = map_leaves(np.asarray, act(obs[t], is_first[t], greedy=greedy))
                acted.append(row)
                reward[t], terminated[t], truncated[t] = env.step(decode(row["action"]), obs[t + 1])
                steps += 1
                if not env.resets_at_once:
                    is_first[t + 1] = ended
                ended = terminated[t] | truncated[t]
                if env.resets_at_once:
                    is_first[t + 1] = ended
                    rows_used += 1 + ended
                    final_obs += [np.array(env.final_obs(index)) for index in np.flatnonzero(ended).tolist()]
                if self._info_keys:
                    for index in np.flatnonzero(ended).tolist():
                        self.tracker.infos[index].append(copy.deepcopy(env.final_info(index, self._info_keys)))
        except Exception:
            self._check_finite(stepped)  # A NaN that an env gave may be why a later step raised.
            raise
        policy_fields = map_leaves(lambda *rows: np.array(rows), *acted)
        self._check_finite({**stepped, "action": policy_fields["action"]})
        self.obs, self._is_first = obs[steps].copy(), is_first[steps].copy()
        flags = {"terminated": terminated, "truncated": truncated, "is_first": is_first}
        fields = {**stepped, **flags, **policy_fields}
        if not env.resets_at_once:
            fields["valid"] = ~is_first[1:]
            for name in ("reward", "terminated", "truncated"):
                fields[name][is_first[1:]] = 0  # Not every env zeroes them on the step that resets it.
            return fields
        fields = insert_final_rows(fields, steps, self._ended, self._final_obs, final_obs)
        self._check_finite({"obs": fields["obs"]})
        self._final_obs = fields["obs"][-1]
        return fields

    def _check_finite(self, fields: dict[str, Any]) -> None:
        found = []
        for order, (name, values) in enumerate(named_leaves(fields)):
            if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
                row, env = np.argwhere(~finite)[0][:2].tolist()
                step = row if name.startswith("obs") else row + 1
                found.append((step, not name.startswith("action"), order, env, name, values[~finite][0]))
        if found:
            step, from_env, _, env, name, value = min(found)
            culprit = f"env {env} returned" if from_env else f"for env {env}, the policy chose"
            raise NonFiniteError(
                f"{culprit} {value} in {name!r} at step {self.rows_made + step} of worker {self._worker}"
            )
