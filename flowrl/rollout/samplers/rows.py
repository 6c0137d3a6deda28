"""The arrays of a fragment, while a sampler fills them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from flowrl.envs.layout import Array, Layout
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.validation.returned import FLOAT32_MAX
from flowrl.errors import NonFiniteError
from flowrl.rollout.episodes import Episode
from flowrl.trees import named_leaves


class Sampled(NamedTuple):
    """A fragment's fields, the episodes that ended in it, and the version of the oldest weights that acted."""

    fields: dict[str, Any]
    episodes: list[Episode]
    weights_version: int


class Rows:
    """Empty rows that begin with the given observations.

    Attributes:
        obs: One array, in the observations' `Layout`.
        mask: The action masks that go with `obs`, if the env's infos have them.
        restarted: The rows that drop the episode in progress, because their env was made again.
        chosen: The actions, and the other fields that the policy adds.
    """

    def __init__(self, length: int, layout: Layout, obs: Array, mask: Array | None, is_first: Array) -> None:
        count = len(is_first)
        self._layout = layout
        self.mask = None if mask is None else np.repeat(mask[None], length + 1, axis=0)
        self.obs = np.zeros((length + 1, *obs.shape), obs.dtype)
        self.is_first = np.zeros((length + 1, count), bool)
        self.obs[0], self.is_first[0] = obs, is_first
        self.reward = np.zeros((length, count))
        self.terminated, self.truncated, self.valid, self.restarted = np.zeros((4, length, count), bool)
        self.chosen: dict[str, Any] = {}

    def fields(self) -> dict[str, Any]:
        """The fields of a batch, without `restarted`."""
        return {
            "obs": self._layout.unpack(self.obs),
            "reward": self.reward.astype(np.float32),
            "terminated": self.terminated,
            "truncated": self.truncated,
            "is_first": self.is_first,
            "valid": self.valid,
            **({} if self.mask is None else {MASK_KEY: self.mask}),
            **self.chosen,
        }

    def check_finite(self, worker: int, first_row: int) -> None:
        """Raises for the earliest NaN or infinity, which is the likely cause of the later ones."""
        found = []
        # The reward comes first, because an observation may repeat it.
        fields = {"reward": self.reward, "obs": self._layout.view(self.obs), "action": self.chosen.get("action", {})}
        for order, (name, values) in enumerate(named_leaves(fields)):
            if values.dtype.kind != "f":
                continue
            # A batch holds rewards as float32, in which a larger one is infinite.
            if not (finite := np.abs(values) <= FLOAT32_MAX if name == "reward" else np.isfinite(values)).all():
                row, env = np.argwhere(~finite)[0][:2].tolist()
                step = row if name.startswith("obs") else row + 1
                found.append((step, not name.startswith("action"), order, env, name, values[~finite][0]))
        if found:
            step, from_env, _, env, name, value = min(found)
            culprit = f"env {env} returned" if from_env else f"for env {env}, the policy chose"
            raise NonFiniteError(f"{culprit} {value} in {name!r} at step {first_row + step} of worker {worker}")
