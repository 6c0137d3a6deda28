"""A network as pure functions of a flat dict of arrays, which is what compiled calls take cheaply."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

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
from flowrl.policies.convolutions import rewriting
from flowrl.policies.encoding.actions import ActionDecoder
from flowrl.policies.encoding.narrowing import Narrowing, fits_32_bits
from flowrl.policies.encoding.observations import NORMALIZED_LIMIT, ObservationEncoder
from flowrl.policies.modes import flax_layers
from flowrl.policies.modes.mode import GREEDY, Mode
from flowrl.policies.modes.scope import LossScope
from flowrl.policies.network import Module, Network, Outputs, is_recurrent, step
from flowrl.policies.weights import Params, WeightArrays, Weights
from flowrl.trees import Array, Tree

Result = TypeVar("Result")


class Randomness(NamedTuple):
    """When a network draws random numbers.

    Attributes:
        keyed: Whether it keeps rngs, or reads `Inputs.key`.
        dropout: Whether it draws some in training alone.
        noise: Whether it draws while it explores.
        greedy_noise: Whether a layer draws even for greedy actions.
    """

    keyed: bool = False
    dropout: bool = False
    noise: bool = False
    greedy_noise: bool = False


class Model:
    """A network's structure, without its values. Making one checks the network and computes nothing.

    Attributes:
        shapes: Each array's shape and dtype, by path.
        trainable: The paths of the arrays that are `nnx.Param`.
        statistics: The paths of those that are `nnx.BatchStat`. The others are constants.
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
        self._compiled_build = jax.jit(self._build, compiler_options=backend.RUN_ONCE)
        self.shapes: dict[str, jax.ShapeDtypeStruct] = jax.eval_shape(self._build, 0)
        self._refuse_hidden_arrays()

    def __reduce__(self) -> tuple[object, ...]:
        return Model, (self._network, self._spaces)

    def initial_params(self, seed: int) -> dict[str, Array]:
        """Fresh values, as NumPy arrays."""
        params: dict[str, Array] = jax.device_get(self._compiled_build(np.uint32(seed)))
        return params

    def module(self, params: Params) -> Module:
        """The NNX module with these values, in the mode of greedy acting."""
        if not self.plain_constants <= params.keys():
            params = {**self._first_constants(), **params}
        states = jax.tree.unflatten(self._layout, [params[path] for path in self._paths])
        return nnx.merge(self._graph, *states, jax.tree.map(jnp.zeros_like, self._rngs))

    @property
    def stateful(self) -> bool:
        """Whether it has statistics or random numbers, so that the rows of a batch are not independent."""
        return bool(self.statistics) or self.randomness.keyed

    @functools.cached_property
    def randomness(self) -> Randomness:
        """Found by tracing the network in each mode."""
        key = jax.eval_shape(jax.random.key, 0)

        def both(key: jax.Array, params: Params) -> list[Outputs]:
            return [self.blank_outputs(params, 2, Mode(training, key)) for training in (False, True)]

        def draws(training: bool, keyed: bool) -> int:
            return jax_compat.count_draws(
                lambda key, params: self.blank_outputs(params, 2, Mode(training, key if keyed else None)),
                key,
                self.shapes,
            )

        keeps_rngs, counts = bool(jax.tree.leaves(self._rngs)), (0, 0, 0)
        keyed = keeps_rngs
        # A network that only a loss uses need not take Inputs. Any other fails again where it is called.
        with contextlib.suppress(Exception):
            if keyed := keeps_rngs or jax_compat.read_inputs(both, key, self.shapes)[0]:
                counts = draws(False, False), draws(False, True), draws(True, True)
        greedy, exploring, training = counts
        greedy_noise = keeps_rngs and greedy > 0
        dropout = self._has_dropout or training > exploring
        return Randomness(keyed, dropout, exploring > greedy or greedy_noise, greedy_noise)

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

    def blank_outputs(self, params: Params, rows: int, mode: Mode = GREEDY) -> Outputs:
        """The outputs for all-zero inputs, of which only the shapes mean anything."""
        state = self.initial_state(params, rows)
        obs, is_first = self.encoder.blank(rows), jnp.ones(rows, bool)
        mode = mode._replace(valid=is_first) if mode.training else mode
        return step(self.module(params), obs, state=state, is_first=is_first, mode=mode)

    def has_convolutions(self) -> bool:
        if all(shape.ndim < 3 for shape in self.shapes.values()):  # No kernel, so no need to trace it.
            return False
        return jax_compat.convolves(lambda params: self.blank_outputs(params, 1), self.shapes)

    def with_fast_convolutions(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """For compiled code that runs the network, or its gradient, on many rows. Apply it after any `grad`."""
        return rewriting.with_fast_convolutions(function) if self.has_convolutions() else function

    def compile(self, function: Callable[[Module, Batch], Tree]) -> Callable[[Weights, Batch], Tree]:
        """Compiles `function(module, batch)` for the CPU. The result takes weights and returns NumPy arrays."""

        @jax.jit
        def compiled(weights: WeightArrays, fields: dict[str, Tree]) -> Tree:
            batch = self.with_rewards(Batch.unchecked(fields), weights.scales)
            with LossScope(None).opened(batch.valid) if self.stateful else contextlib.nullcontext():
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
        flax_layers.adapt(module)
        self._has_dropout = flax_layers.has_dropout(module)
        self.recurrent = is_recurrent(module)
        in_variables = constants.leaf_paths(jax.tree.leaves_with_path([nnx.state(module)]))
        constants.adopt_arrays(module)
        self._hidden = constants.hidden_arrays(module)
        self._graph, rngs, *states = nnx.split(module, nnx.RngState, nnx.Param, nnx.BatchStat, ...)
        # Random numbers come of the key of each call, so they are no part of the weights.
        self._rngs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), rngs)
        leaves, self._layout = jax.tree.flatten_with_path(states)
        self._paths = constants.leaf_paths(leaves)
        self.plain_constants = frozenset(self._paths).difference(in_variables)
        for path, (_, leaf) in zip(self._paths, leaves, strict=True):
            if isinstance(leaf, np.ndarray) and not fits_32_bits(leaf):
                raise ConfigError(f"the network's {path!r} has {leaf.dtype} values that do not fit JAX's 32 bits")
        trained, moved = (len(jax.tree.leaves(state)) for state in states[:2])
        self.trainable, self.statistics = tuple(self._paths[:trained]), tuple(self._paths[trained : trained + moved])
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
