"""What a sampler acts with: one call for each step of all its envs or agents."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from flowrl.policies import backend
from flowrl.policies.functions import Fields, Noise, PolicyFunctions, RecurrentState
from flowrl.policies.inference.accelerator import AcceleratorInference
from flowrl.policies.inference.fastest import fastest_inference
from flowrl.policies.inference.interface import LoadedAct
from flowrl.policies.policy import Policy
from flowrl.policies.weights import Weights
from flowrl.trees import Array, Tree

NOISE_STEPS = 128
"""Steps whose random numbers are drawn in one call. Drawing them step by step costs more than a small net."""


class LoadedWeights(NamedTuple):
    """Weights that the `PolicyRunner` which loaded them can act with."""

    version: int
    act: LoadedAct


class PolicyRunner:
    """Acts on `rows` observations at a time, with any weights of one policy, and draws the exploration's noise.

    The noise is drawn on the CPU even with `on_gpu`, so a seed gives the same noise wherever the policy acts.

    Attributes:
        decode: Makes the env's actions of the policy's.
        blank_state: Zeros in the shape of one row's recurrent state, or None.
    """

    def __init__(self, policy: Policy, rows: int, seed: int, *, on_gpu: bool = False) -> None:
        model = policy.model
        functions = PolicyFunctions(model, policy.exploration)
        self.decode = model.decoder.decode
        self._policy, self._rows = policy, rows
        self._narrowed = model.narrowing.observations
        self._inference = AcceleratorInference(functions.act) if on_gpu else fastest_inference(functions)
        self._first_state = _zeros(jax.eval_shape(lambda params: functions.initial_state(params, rows), model.shapes))
        self.blank_state: Tree = jax.tree.map(lambda leaf: leaf[0, ...], self._first_state)

        def draw(seed_and_chunk: jax.Array) -> Tree:
            keys = jax.random.split(jax.random.wrap_key_data(seed_and_chunk, impl="threefry2x32"), NOISE_STEPS)
            return jax.vmap(lambda key: functions.draw(key, rows))(keys)

        self._draw = jax.jit(draw, out_shardings=jax.sharding.make_single_device_sharding(backend.cpu_device()))
        self.seed_noise(seed)

    def seed_noise(self, seed: int) -> None:
        """Starts the exploration's random numbers afresh."""
        self._draws = self._draw_steps(seed)

    def warm_up(self, obs: Tree, ready: Array | None = None) -> None:
        """Compiles the calls, so that workers do it side by side while the run starts."""
        blank = self.load(Weights(0, _zeros(self._policy.model.shapes), self._policy.scales()))
        levels, is_first = np.zeros(self._rows, np.float32), np.ones(self._rows, bool)
        self.act(blank, obs, levels=levels, greedy=False, is_first=is_first, ready=ready)

    def load(self, weights: Weights) -> LoadedWeights:
        """Readies weights for `act`. Many can be loaded at once."""
        return LoadedWeights(weights.version, self._inference.load(weights.arrays()))

    def act(
        self,
        weights: LoadedWeights,
        obs: Tree,
        *,
        levels: Array,
        greedy: bool,
        mask: Array | None = None,
        state: Tree = None,
        is_first: Array | None = None,
        ready: Array | None = None,
    ) -> tuple[Fields, Tree]:
        """The rows' fields as NumPy arrays, and the `state` for the next call. See `PolicyFunctions.act`.

        `state` is None at first. Only a recurrent policy reads `state`, `is_first` and `ready`.
        """
        arrays = self._first_state if state is None else state
        state = None if arrays is None else RecurrentState(arrays, is_first, ready)
        return weights.act(self._narrowed(obs), state, mask, None if greedy else Noise(next(self._draws), levels))

    def _draw_steps(self, seed: int) -> Iterator[Tree]:
        for chunk in itertools.count():
            drawn = jax.device_get(self._draw(np.array([seed, chunk], np.uint32)))
            if isinstance(drawn, np.ndarray):
                yield from drawn
            else:
                leaves, layout = jax.tree.flatten(drawn)
                for step in range(NOISE_STEPS):
                    yield jax.tree.unflatten(layout, [leaf[step] for leaf in leaves])


def _zeros(shapes: Tree) -> Tree:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
