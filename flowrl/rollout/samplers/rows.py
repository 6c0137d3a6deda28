"""The arrays of a fragment, while a sampler fills them."""

from __future__ import annotations

import sys

import numpy as np

from flowrl.envs.infos.fields import InfoFields
from flowrl.envs.layout import Layout
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.validation.returned import FLOAT32_MAX
from flowrl.errors import NonFiniteError
from flowrl.rollout.samplers.finite import non_finite
from flowrl.trees import Array, Tree


class Rows:
    """Empty rows that begin with the given observations.

    Attributes:
        obs: One array, in the observations' `Layout`.
        mask: The action masks that go with `obs`, if the env's infos have them.
        info: The packed `info_fields` of each row's step. Those of filler are ignored.
        restarted: The rows that drop the episode in progress, because their env was made again.
        chosen: The actions, and the other fields that the policy adds.
        oldest_version: Lower this for a row that was chosen by older weights than the request's.
    """

    def __init__(
        self,
        length: int,
        layout: Layout,
        obs: Array,
        mask: Array | None,
        is_first: Array,
        info_fields: InfoFields | None = None,
    ) -> None:
        count = len(is_first)
        self._info_fields = info_fields or InfoFields()
        self.info = np.zeros((length, count, self._info_fields.width))
        self._layout = layout
        self.mask = None if mask is None else np.repeat(mask[None], length + 1, axis=0)
        self.obs = np.zeros((length + 1, *obs.shape), obs.dtype)
        self.is_first = np.zeros((length + 1, count), bool)
        self.obs[0], self.is_first[0] = obs, is_first
        self.reward = np.zeros((length, count))
        self.terminated, self.truncated, self.valid, self.restarted = np.zeros((4, length, count), bool)
        self.chosen: dict[str, Tree] = {}
        self.oldest_version = sys.maxsize

    def fields(self) -> dict[str, Tree]:
        """The fields of a batch, without `restarted`."""
        infos = {}
        if self._info_fields:
            infos = self._info_fields.unpack(np.where(self.valid[..., None], self.info, 0), beside=self.chosen)
        return {
            "obs": self._layout.unpack(self.obs),
            "reward": self.reward.astype(np.float32),
            "terminated": self.terminated,
            "truncated": self.truncated,
            "is_first": self.is_first,
            "valid": self.valid,
            **({} if self.mask is None else {MASK_KEY: self.mask}),
            **self.chosen,
            **infos,
        }

    def check_finite(self, worker: int, first_row: int) -> None:
        """Raises for the earliest NaN or infinity, which is the likely cause of the later ones."""
        # In the order of cause and effect: an observation may repeat the reward. A batch's rewards are float32.
        faults = [
            *non_finite(self.chosen.get("action", {}), "action"),
            *non_finite(self.reward, "reward", FLOAT32_MAX),
            *non_finite(self._info_fields.unpack(self.info, np.float64), "info", FLOAT32_MAX),
            *non_finite(self._layout.view(self.obs), "obs"),
        ]
        if faults:
            steps = [at[0] + (not name.startswith("obs")) for name, at, _ in faults]
            name, (_, env, *_), value = faults[steps.index(step := min(steps))]
            culprit = f"for env {env}, the policy chose" if name.startswith("action") else f"env {env} returned"
            raise NonFiniteError(f"{culprit} {value} in {name!r} at step {first_row + step} of worker {worker}")
