"""A network as pure functions of a flat dict of arrays, which is what compiled calls take cheaply."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from flowrl.batch import Batch
from flowrl.envs.factory import Spaces
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.spaces import leaf_spaces
from flowrl.errors import ConfigError
from flowrl.policies import backend
from flowrl.policies.actions import ActionDecoder
from flowrl.policies.compile_cache import use_compile_cache
from flowrl.policies.network import Network, Outputs, is_recurrent, step
from flowrl.policies.observations import NORMALIZED_LIMIT, ObservationEncoder
from flowrl.policies.weights import Weights

Params = Mapping[str, Any]


class Model:
    """A network's structure, without its values. Making one checks the network and computes nothing.

    Attributes:
        shapes: Each array's shape and dtype, by path.
        trainable: The paths of the arrays that are `nnx.Param`. The others are constants.
    """

    def __init__(self, network: Network, spaces: Spaces) -> None:
        use_compile_cache()
        self.encoder = ObservationEncoder(spaces.observation_space)
        self.decoder = ActionDecoder(spaces.action_space)
        self._observes_mask = _observes_mask(spaces, self.decoder.mask_size)
        self._network = network
        self._spaces = spaces
        # It runs once, and optimizing its random numbers takes seconds.
        self._compiled_build = jax.jit(self._build, compiler_options={"xla_backend_optimization_level": 0})
        self.shapes: dict[str, jax.ShapeDtypeStruct] = jax.eval_shape(self._build, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._network, self._spaces)

    def initial_params(self, seed: int) -> dict[str, Any]:
        """Fresh values, as NumPy arrays."""
        params: dict[str, Any] = jax.device_get(self._compiled_build(np.uint32(seed)))
        return params

    def module(self, params: Params) -> Any:
        """The NNX module with these values."""
        return nnx.merge(self._graph, *jax.tree.unflatten(self._layout, [params[path] for path in self._paths]))

    def observe(self, obs: Any, scales: Params) -> Any:
        """Encodes and normalizes observations."""
        return self.encoder.encode(obs, scales)

    def mask(self, obs: Any, given: Any = None) -> Any:
        """The actions that both the observation's own mask and a given one allow, or None if there is neither."""
        if not self._observes_mask:
            return given
        parts = [jnp.asarray(part) != 0 for part in jax.tree.leaves(obs[MASK_KEY])]
        own = jnp.concatenate(parts, axis=-1)
        return own if given is None else own & given

    def with_observations(self, batch: Batch, scales: Params) -> Batch:
        """The batch with the observations that the network takes, and with `action_mask` if there is any."""
        mask = self.mask(batch.obs, batch.fields.get(MASK_KEY))
        return batch.replace(obs=self.observe(batch.obs, scales), action_mask=mask)

    def with_rewards(self, batch: Batch, scales: Params) -> Batch:
        """The batch with the rewards that the loss takes."""
        if "reward_scale" not in scales:
            return batch
        scaled = batch.reward * scales["reward_scale"]
        return batch.replace(reward=jnp.clip(scaled, -NORMALIZED_LIMIT, NORMALIZED_LIMIT))

    def initial_state(self, params: Params, rows: int) -> Any:
        """The recurrent state for that many envs, or None."""
        if not self.recurrent:
            return None
        one = self.module(params).initial_state()
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (rows, *jnp.shape(leaf))), one)

    def blank_outputs(self, params: Params, rows: int) -> Outputs:
        """The outputs for all-zero inputs, of which only the shapes mean anything."""
        state = self.initial_state(params, rows)
        return step(self.module(params), self.encoder.blank(rows), state=state, is_first=jnp.ones(rows, bool))

    def has_convolutions(self) -> bool:
        if all(shape.ndim < 3 for shape in self.shapes.values()):  # No kernel, so no need to trace it.
            return False
        return "conv_general_dilated" in str(jax.make_jaxpr(lambda params: self.blank_outputs(params, 1))(self.shapes))

    def compile(self, function: Callable[[Any, Batch], Any]) -> Callable[[Weights, Batch], Any]:
        """Compiles `function(module, batch)` for the CPU. The result takes weights and returns NumPy arrays."""

        @jax.jit
        def compiled(params: Params, scales: Params, fields: dict[str, Any]) -> Any:
            batch = self.with_observations(self.with_rewards(Batch.unchecked(fields), scales), scales)
            return function(self.module(params), batch)

        @functools.lru_cache(maxsize=1)
        def on_cpu(weights: Weights) -> Any:
            return backend.to_cpu((dict(weights.params), dict(weights.scales)))

        return lambda weights, batch: jax.tree.map(np.asarray, compiled(*on_cpu(weights), batch.fields))

    def _build(self, seed: Any) -> dict[str, Any]:
        module = self._network(self.encoder.encoded_space, self._spaces.action_space, nnx.Rngs(jax.random.key(seed)))
        if not isinstance(module, nnx.Module):
            raise ConfigError(f"a network must be a flax.nnx.Module, not {type(module).__name__}")
        if jax.tree.leaves(nnx.state(module, (nnx.BatchStat, nnx.RngState))):
            raise ConfigError(
                f"{type(module).__name__} has BatchNorm, Dropout or stored rngs, whose state would differ between "
                "acting and learning; use LayerNorm, and keep no rngs in the module"
            )
        self.recurrent = is_recurrent(module)
        self._graph, *states = nnx.split(module, nnx.Param, ...)
        leaves, self._layout = jax.tree.flatten_with_path(states)
        self._paths = [_path(keys[1:]) for keys, _ in leaves]
        self.trainable = tuple(self._paths[: len(jax.tree.leaves(states[0]))])
        return {path: leaf for path, (_, leaf) in zip(self._paths, leaves, strict=True)}


def _observes_mask(spaces: Spaces, size: int) -> bool:
    observations = spaces.observation_space
    if not isinstance(observations, gym.spaces.Dict) or MASK_KEY not in observations.spaces:
        return False
    shapes = [leaf.shape for _, leaf in leaf_spaces(observations[MASK_KEY])]
    if not size:
        raise ConfigError(f"the observations have an {MASK_KEY}, but {spaces.action_space} has nothing to mask")
    if any(len(shape) != 1 for shape in shapes) or sum(shape[0] for shape in shapes) != size:
        raise ConfigError(
            f"the observations' {MASK_KEY} is {observations[MASK_KEY]}, but {spaces.action_space} needs "
            f"a vector of {size} entries: one for each value of each choice"
        )
    return True


def _path(keys: Any) -> str:
    return "/".join(str(key.key) for key in keys if isinstance(key, jax.tree_util.DictKey))
