"""Compiles a policy's acting, with its normalizers and encodings, into a program that needs none of its source."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from flowrl.envs.multi_agent import STATE_KEY
from flowrl.envs.spaces import map_space
from flowrl.policies.encoding.narrowing import input_dtype
from flowrl.policies.functions import Noise, PolicyFunctions, RecurrentState
from flowrl.policies.policy import Policy
from flowrl.policies.weights import WeightArrays
from flowrl.trees import Tree

logger = logging.getLogger("flowrl")


class Program(NamedTuple):
    """`act(constants, obs, state, masks, keys) -> (greedy action, explored action, next state)`, for many rows.

    The first four arguments are lists of leaves. The constants are the parameters and then the scales, both in
    the order of their names, and then the level of exploration. `masks` holds one mask if `takes_mask`, or none.
    """

    exported: jax.export.Exported
    takes_mask: bool


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    """Keeps the paths of the user's files out of a program that they may hand to others."""
    option = "jax_traceback_in_locations_limit"
    before = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


@_without_source_locations()
def compile_program(policy: Policy, weights: WeightArrays, *, global_state: bool) -> Program:
    """The weights give only their shapes. The env's global state is left out, since only a critic reads it."""
    model, functions = policy.model, PolicyFunctions(policy.model, policy.exploration)
    level = policy.exploration.levels(env_steps=0, worker=0, num_workers=1, num_envs=1)
    constants, layout = jax.tree.flatten((weights, level))
    states, state_layout = jax.tree.flatten(model.initial_state(weights.params, 1))
    given = map_space(lambda leaf: leaf, policy.spaces.observation_space)
    left_out = {STATE_KEY: given.pop(STATE_KEY)} if global_state else {}
    leaves, obs_layout = jax.tree.flatten(given)
    no_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), left_out)

    def act_on_one(constants: Tree, obs: Tree, state: Tree, mask: Tree, key: Tree, env_state: Tree = no_state) -> Tree:
        weights, level = jax.tree.unflatten(layout, constants)
        obs = jax.tree.unflatten(obs_layout, obs)
        if left_out:
            obs |= jax.tree.map(jnp.asarray, env_state)
        obs, state, mask = jax.tree.map(lambda leaf: leaf[None], (obs, state, mask))
        state = RecurrentState(jax.tree.unflatten(state_layout, state), jnp.zeros(1, bool)) if state else None
        outputs, _ = functions.forward(weights, obs, state, mask[0] if mask else None)
        key, exploring = jax.random.wrap_key_data(key), outputs
        if model.randomness.noise:
            for_network, key = jax.random.split(key)
            keys = jax.random.bits(for_network, (1, 2), jnp.uint32)
            exploring, _ = functions.forward(weights, obs, state, mask[0] if mask else None, keys)
        noise = Noise(policy.exploration.noise(outputs, key), level)
        greedy, explored = functions.choose(outputs, None)["action"], functions.choose(exploring, noise)["action"]
        return jax.tree.map(lambda leaf: leaf[0], (greedy, explored, jax.tree.leaves(outputs.state)))

    if left_out:
        blank = [np.zeros(leaf.shape, input_dtype(leaf)) for leaf in leaves]
        others: Tree = constants, blank, [leaf[0] for leaf in states], [], np.zeros(2, np.uint32)
        act_on_state = functools.partial(act_on_one, *jax.tree.map(jnp.asarray, others))
        if jax.export.export(jax.jit(act_on_state))(no_state).module_kept_var_idx:
            logger.warning(
                "%s's actions depend on %r, for which eval and exported files have only zeros; "
                "let only the network's value read it",
                policy.name,
                STATE_KEY,
            )
    (rows,) = jax.export.symbolic_shape("rows")

    def each_row(shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), jax.dtypes.canonicalize_dtype(dtype))

    def export(masks: list[jax.ShapeDtypeStruct]) -> jax.export.Exported:
        # Mapped over single rows, so that the user's network never meets a batch size that is only a symbol.
        act = jax.jit(jax.vmap(act_on_one, in_axes=(None, 0, 0, 0, 0)))
        obs = [each_row(leaf.shape, input_dtype(leaf)) for leaf in leaves]
        state = [each_row(leaf.shape[1:], leaf.dtype) for leaf in states]
        return jax.export.export(act, platforms=["cpu"])(constants, obs, state, masks, each_row((2,), np.uint32))

    if model.decoder.mask_size:
        try:
            return Program(export([each_row((model.decoder.mask_size,), bool)]), takes_mask=True)
        except NotImplementedError:  # A distribution of the user's own may know no masks.
            pass
    return Program(export([]), takes_mask=False)
