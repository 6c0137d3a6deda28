"""Runs a policy as compiled code."""

from __future__ import annotations

import jax
import numpy as np

from flowrl.policies import backend
from flowrl.policies.functions import Fields, Noise, RecurrentState
from flowrl.policies.inference.interface import Act, LoadedAct
from flowrl.policies.weights import WeightArrays
from flowrl.trees import Tree


class XlaInference:
    """An `Inference` that keeps the weights and the recurrent state on `device`."""

    def __init__(self, act: Act, device: jax.Device) -> None:
        self._device = device
        # With the device named, a state from the host and one from the last call share one compilation.
        self._act = jax.jit(act, in_shardings=jax.sharding.make_single_device_sharding(device))

    def load(self, weights: WeightArrays) -> LoadedAct:
        on_device = backend.to_device(weights, self._device)

        def act(obs: Tree, state: RecurrentState | None, mask: Tree, noise: Noise | None) -> tuple[Fields, Tree]:
            fields, after = self._act(on_device, obs, state, mask, noise)
            return self._fetch(fields), after

        return act

    def _fetch(self, fields: Fields) -> Fields:
        return {name: _to_numpy(field) for name, field in fields.items()}


def _to_numpy(tree: Tree) -> Tree:
    # Most fields are one array, and walking a tree would cost as much as converting them.
    return np.asarray(tree) if hasattr(tree, "dtype") else jax.tree.map(np.asarray, tree)
