"""A network as pure functions of a flat dict of arrays, which is what compiled calls take cheaply."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Sequence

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
from flowrl.policies import backend, constants, jax_compat
from flowrl.policies.compile_cache import use_compile_cache
from flowrl.policies.encoding.actions import ActionDecoder
from flowrl.policies.encoding.narrowing import Narrowing, fits_32_bits
from flowrl.policies.encoding.observations import NORMALIZED_LIMIT, ObservationEncoder
from flowrl.policies.network import Module, Network, Outputs, is_recurrent, step
from flowrl.policies.weights import Params, WeightArrays, Weights
from flowrl.trees import Array, Tree


class Model:
    """A network's structure, without its values. Making one checks the network and computes nothing.

    Attributes:
        shapes: Each array's shape and dtype, by path.
        trainable: The paths of the arrays that are `nnx.Param`. The others are constants.
        plain_constants: The paths of the `jnp` arrays that are in no `nnx.Variable`. Saved weights may lack them.
    """

    def __init__(self, network: Network, spaces: Spaces) -> None:
        use_compile_cache()
        self.encoder = ObservationEncoder(spaces.observation_space)
        self.narrowing = Narrowing(spaces.observation_space)
        self.decoder = ActionDecoder(spaces.action_space)
        self._observes_mask = _observes_mask(spaces, self.decoder.mask_size)
        self._network = network
        self._spaces = spaces
        # It runs once, and optimizing its random numbers takes seconds.
        self._compiled_build = jax.jit(self._build, compiler_options={"xla_backend_optimization_level": 0})
        self.shapes: dict[str, jax.ShapeDtypeStruct] = jax.eval_shape(self._build, 0)
        self._refuse_hidden_arrays()

    def __reduce__(self) -> tuple[object, ...]:
        return Model, (self._network, self._spaces)

    def initial_params(self, seed: int) -> dict[str, Array]:
        """Fresh values, as NumPy arrays."""
        params: dict[str, Array] = jax.device_get(self._compiled_build(np.uint32(seed)))
        return params

    def module(self, params: Params) -> Module:
        """The NNX module with these values."""
        if not self.plain_constants <= params.keys():
            params = {**self._first_constants(), **params}
        return nnx.merge(self._graph, *jax.tree.unflatten(self._layout, [params[path] for path in self._paths]))

    def observe(self, obs: Tree, scales: Params) -> Tree:
        """Encodes and normalizes observations."""
        return self.encoder.encode(obs, scales)

    def mask(self, obs: Tree, given: Tree = None) -> Tree:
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
        """The batch with the rewards that the loss takes, and with only finite numbers in its filler."""
        batch = _without_filler_values(batch)
        if "reward_scale" not in scales:
            return batch
        scaled = batch.reward * scales["reward_scale"]
        return batch.replace(reward=jnp.clip(scaled, -NORMALIZED_LIMIT, NORMALIZED_LIMIT))

    def initial_state(self, params: Params, rows: int) -> Tree:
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
        return jax_compat.convolves(lambda params: self.blank_outputs(params, 1), self.shapes)

    def compile(self, function: Callable[[Module, Batch], Tree]) -> Callable[[Weights, Batch], Tree]:
        """Compiles `function(module, batch)` for the CPU. The result takes weights and returns NumPy arrays."""

        @jax.jit
        def compiled(weights: WeightArrays, fields: dict[str, Tree]) -> Tree:
            batch = self.with_rewards(Batch.unchecked(fields), weights.scales)
            return function(self.module(weights.params), self.with_observations(batch, weights.scales))

        on_cpu = functools.lru_cache(maxsize=1)(lambda weights: backend.to_cpu(weights.arrays()))
        return lambda weights, batch: jax.tree.map(
            np.asarray, compiled(on_cpu(weights), self.narrowing.batch(batch).fields)
        )

    @functools.cached_property
    def _first_constants(self) -> Callable[[], Params]:
        return jax.jit(lambda: {path: array for path, array in self._build(0).items() if path in self.plain_constants})

    def _refuse_hidden_arrays(self) -> None:
        """Only if the network computes with one, since a layer may keep an initializer that it is done with."""
        if self._hidden and jax_compat.uses_leaked_tracer(lambda params: self.blank_outputs(params, 1), self.shapes):
            raise ConfigError(
                f"the network keeps a jnp array inside {' or '.join(map(repr, self._hidden))}, where it cannot be "
                "saved or sent to workers; make the array an attribute of a module, or a NumPy array"
            )

    def _build(self, seed: int | jax.Array) -> dict[str, Tree]:
        module = self._network(self.encoder.encoded_space, self._spaces.action_space, nnx.Rngs(jax.random.key(seed)))
        if not isinstance(module, nnx.Module):
            raise ConfigError(f"a network must be a flax.nnx.Module, not {type(module).__name__}")
        if jax.tree.leaves(nnx.state(module, (nnx.BatchStat, nnx.RngState))):
            raise ConfigError(
                f"{type(module).__name__} has BatchNorm, Dropout or stored rngs, whose state would differ between "
                "acting and learning; use LayerNorm, and keep no rngs in the module"
            )
        self.recurrent = is_recurrent(module)
        in_variables = _paths(jax.tree.leaves_with_path([nnx.state(module)]))
        constants.adopt_arrays(module)
        self._hidden = constants.hidden_arrays(module)
        self._graph, *states = nnx.split(module, nnx.Param, ...)
        leaves, self._layout = jax.tree.flatten_with_path(states)
        self._paths = _paths(leaves)
        self.plain_constants = frozenset(self._paths).difference(in_variables)
        for path, (_, leaf) in zip(self._paths, leaves, strict=True):
            if isinstance(leaf, np.ndarray) and not fits_32_bits(leaf):
                raise ConfigError(f"the network's {path!r} has {leaf.dtype} values that do not fit JAX's 32 bits")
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


def _paths(leaves: Sequence[tuple[Sequence[object], object]]) -> list[str]:
    """Each leaf's attributes and keys. The leaves of a variable that holds a list or a tuple are also numbered."""
    names = ["/".join(str(key.key) for key in keys if isinstance(key, jax.tree_util.DictKey)) for keys, _ in leaves]
    numbers = {name: itertools.count() for name, count in collections.Counter(names).items() if count > 1}
    return [f"{name}/{next(numbers[name])}" if name in numbers else name for name in names]


def _without_filler_values(batch: Batch) -> Batch:
    """Zeroes non-finite numbers in filler. Masking the loss is not enough: 0 * NaN is NaN in its gradient."""
    valid = batch.valid
    edge = jnp.zeros_like(valid[:1])
    with_successors = jnp.concatenate([valid, edge]) | jnp.concatenate([edge, valid])
    read = {1: valid.any(axis=0, keepdims=True), batch.length: valid, batch.length + 1: with_successors}

    def clean(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return jnp.where(jnp.expand_dims(read[len(leaf)], range(2, leaf.ndim)) | jnp.isfinite(leaf), leaf, 0)

    return Batch.unchecked(jax.tree.map(clean, batch.fields))
