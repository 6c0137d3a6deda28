"""A worker's policy: one call on the CPU for each step of all its envs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flowrl.policies import backend, network
from flowrl.policies.functions import Noise, PolicyFunctions
from flowrl.policies.inference.fastest import fastest_inference
from flowrl.policies.model import Model
from flowrl.policies.policy import Policy
from flowrl.policies.timeline import where_rows
from flowrl.policies.weights import Weights

NOISE_STEPS = 128
"""Steps whose random numbers are drawn in one call. Drawing them step by step costs more than a small net."""


class Actor:
    """Holds the current weights, exploration levels and recurrent state for `count` envs.

    Attributes:
        decode: Makes the env's actions of the policy's.
        version: That of the loaded weights.
    """

    def __init__(self, policy: Policy, count: int, seed: int) -> None:
        self._model = model = policy.model
        self.decode = model.decoder.decode
        self._narrowed = model.narrowing.observations
        self.version = 0
        self._weights: Weights | None = None
        self._policy = policy
        self._seed = seed
        self._levels: NDArray[np.float32] = np.zeros(count, np.float32)
        self._state: Any = None
        self._inference = fastest_inference(PolicyFunctions(model, policy.exploration))
        self._on_cpu: Any = None
        self.seed_noise(seed)
        exploration = policy.exploration

        def act(loaded: Any, obs: Any, mask: Any, noise: Any, state: Any, is_first: Any, ready: Any) -> tuple[Any, Any]:
            params, scales, levels = loaded
            outputs, fields = _forward(model, params, scales, obs, mask, state, is_first)
            after = outputs.state if ready is None else where_rows(ready, outputs.state, state)
            if noise is None:
                return {**fields, "action": exploration.greedy(outputs)}, after
            action, extras = exploration.explore(outputs, noise, levels)
            return {**fields, **extras, "action": action}, after

        def draw(seed_and_chunk: Any) -> Any:
            keys = jax.random.split(jax.random.wrap_key_data(seed_and_chunk, impl="threefry2x32"), NOISE_STEPS)
            outputs = model.blank_outputs(jax.tree.map(jnp.zeros_like, model.shapes), count)
            return jax.vmap(lambda key: exploration.noise(outputs, key))(keys)

        self._act = jax.jit(act)
        self._draw = jax.jit(draw, out_shardings=jax.sharding.make_single_device_sharding(backend.cpu_device()))

    def seed_noise(self, seed: int) -> None:
        """Starts the exploration's random numbers afresh."""
        self._noise = self._noise_stream(seed)

    def warm_up(self, obs: Any, ready: Any = None) -> None:
        """Compiles the calls, so that workers do it side by side while the run starts."""
        blank = {path: np.zeros(shape.shape, shape.dtype) for path, shape in self._model.shapes.items()}
        self.load(Weights(0, blank, self._policy.scales()), self._levels)
        self.act(obs, np.ones(len(self._levels), bool), greedy=False, ready=ready)
        self._weights = None

    def load(self, weights: Weights | None, levels: NDArray[np.float32]) -> None:
        """Takes a request's weights. Without any, as when nothing broadcasts, it makes up its own."""
        if weights is None:
            weights = self._weights or Weights(0, self._model.initial_params(self._seed), self._policy.scales())
        if weights is not self._weights or not np.array_equal(levels, self._levels):
            self._weights, self._levels, self.version = weights, levels, weights.version
            self._loaded, self._on_cpu = (dict(weights.params), dict(weights.scales), levels), None
            self._in_numpy = self._inference.load(weights.arrays())
        if self._model.recurrent and self._state is None:
            self._state = backend.to_cpu(jax.device_get(self._model.initial_state(weights.params, len(levels))))

    def act(self, obs: Any, is_first: Any, *, greedy: bool, ready: Any = None, mask: Any = None) -> dict[str, Any]:
        """The actions, and the other fields that the policy adds to a row, as NumPy arrays.

        With the mask `ready`, the recurrent state of the other envs stays as it is. `mask` says which actions
        are allowed, besides any mask in the observations.
        """
        obs, noise = self._narrowed(obs), None if greedy else next(self._noise)
        if self._state is None:
            return self._in_numpy(obs, None, mask, None if greedy else Noise(noise, self._levels))[0]
        self._on_cpu = self._on_cpu or backend.to_cpu(self._loaded)
        fields, self._state = self._compiled(self._on_cpu, obs, mask, noise, self._state, is_first, ready)
        return fields

    def call(
        self, loaded: Any, obs: Any, mask: Any, state: Any, is_first: Any, *, greedy: bool, ready: Any = None
    ) -> tuple[dict[str, Any], Any]:
        """`act` with the given (params, scales, levels) and recurrent state. It also returns the next state."""
        noise = None if greedy else next(self._noise)
        return self._compiled(loaded, self._narrowed(obs), mask, noise, state, is_first, ready)

    def _compiled(
        self, loaded: Any, obs: Any, mask: Any, noise: Any, state: Any, is_first: Any, ready: Any
    ) -> tuple[dict[str, Any], Any]:
        if state is None:
            is_first = ready = None  # Passing an array costs a few microseconds, and only memory needs these.
        fields, state = self._act(loaded, obs, mask, noise, state, is_first, ready)
        # Most fields are one array, and walking the whole tree would cost as much as converting them.
        arrays = {k: np.asarray(v) if hasattr(v, "dtype") else jax.tree.map(np.asarray, v) for k, v in fields.items()}
        return arrays, state

    def blank_state(self) -> Any:
        """Zeros in the shape of one row's recurrent state, or None."""
        shapes = jax.eval_shape(lambda params: self._model.initial_state(params, 1), self._model.shapes)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), shapes)

    def _noise_stream(self, seed: int) -> Iterator[Any]:
        for chunk in range(2**32):
            drawn = self._draw(np.array([seed, chunk], np.uint32))
            leaves, layout = jax.tree.flatten(jax.device_get(drawn))
            if jax.tree_util.treedef_is_leaf(layout) and leaves:
                yield from leaves[0]
            else:
                for step in range(NOISE_STEPS):
                    yield jax.tree.unflatten(layout, [leaf[step] for leaf in leaves])


def _forward(
    model: Model, params: Any, scales: Any, obs: Any, mask: Any, state: Any, is_first: Any
) -> tuple[network.Outputs, dict[str, Any]]:
    module = model.module(params)
    fields = {} if state is None else {"state": network.reset_state(module, state, is_first)}
    observed, mask = model.observe(obs, scales), model.mask(obs, mask)
    return network.step(module, observed, state=state, is_first=is_first, mask=mask), fields
