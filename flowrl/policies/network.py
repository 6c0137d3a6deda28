"""The contract between flowrl and a network, and the code that runs one over a batch.

A network is a Flax NNX module, made by `network(observation_space, action_space, rngs)`. It is called with
`Inputs` for one step of N rows, and returns `Outputs`. A recurrent one also has `initial_state()`, which
returns one row's state. flowrl resets that state between episodes and applies action masks, so that no
network has to.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx

from flowrl.batch import Batch
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.spaces import Space
from flowrl.errors import ConfigError
from flowrl.policies.distributions import MASKED_LOGIT
from flowrl.policies.timeline import Timeline, where_rows
from flowrl.trees import Tree

Network: TypeAlias = Callable[[Space, Space, nnx.Rngs], nnx.Module]
"""What makes a module of an observation space, an action space and random numbers."""

Module: TypeAlias = Any
"""A user's `nnx.Module`, with its weights. The user decides its methods and attributes, and a loss may use any."""


class Inputs(NamedTuple):
    """What a network gets for one step.

    Attributes:
        obs: [N, ...] float32, encoded and normalized, in the observation space that the network was made with.
            For a Dict or a Tuple, a dict or a tuple of those.
        state: The recurrent state, [N, ...] in each array, or None for a network without memory.
    """

    obs: Tree
    state: Tree = None


class Outputs(NamedTuple):
    """What a network returns. Set the fields that your loss and exploration read.

    Attributes:
        distribution: Over actions. For a Box, the range -1 to 1 stands for the space's bounds.
        value: [N], the state's value.
        q: [N, actions], each action's value.
        state: The next recurrent state.
        extra: Any other arrays, [N, ...], for a loss of your own.
        features: What the network's method `action_values(features, action)` takes, for DDPG, TD3 and SAC.
    """

    distribution: Any = None
    value: Tree = None
    q: Tree = None
    state: Tree = None
    extra: Tree = None
    features: Tree = None


def is_recurrent(model: Module) -> bool:
    return hasattr(model, "initial_state") and model.initial_state() is not None


def step(model: Module, obs: Tree, *, state: Tree = None, is_first: Tree = None, mask: Tree = None) -> Outputs:
    """Calls the network for one step: resets the state in the rows `is_first`, if given, and applies the mask."""
    if state is not None and is_first is not None:
        state = reset_state(model, state, is_first)
    return _call(model, obs, state, mask)


def reset_state(model: Module, state: Tree, is_first: Tree) -> Tree:
    """Puts the initial state in the rows that begin an episode."""
    return where_rows(is_first, model.initial_state(), state)


def unroll(model: Module, batch: Batch, rows: slice = slice(None, -1)) -> Outputs:
    """Runs the network over a batch's observations. Each output then has the shape [time, B, ...].

    A recurrent network starts from the state that the worker had, as `Timeline` describes.

    Args:
        model: The network.
        batch: As a loss gets it.
        rows: Which of the T + 1 observations to return outputs for. By default, the T that were acted on;
            `slice(1, None)` gives their successors and `slice(None)` gives all.
    """
    inputs = (batch.obs, batch.fields.get(MASK_KEY))
    if not is_recurrent(model):
        return _all_at_once(model, jax.tree.map(lambda leaf: leaf[rows], inputs), None, batch.columns)
    timeline = Timeline.of(batch)
    if getattr(model, "takes_timelines", False):
        outputs = _all_at_once(model, inputs, timeline, batch.columns)
    else:

        def advance(state: Tree, row: Tree) -> tuple[Tree, Outputs]:
            stepped = _call(model, row[0], state, row[1])
            return stepped.state, stepped

        outputs = timeline.scan(advance, model.initial_state(), inputs)
    return Outputs(*jax.tree.map(lambda leaf: leaf[rows], outputs))


def unroll_both(model: Module, batch: Batch) -> tuple[Outputs, Outputs]:
    """The outputs for the T observations that were acted on, and for their successors."""
    if batch.length == 1 and not is_recurrent(model):  # Apart, so that no gradient is computed for the successors.
        return unroll(model, batch), unroll(model, batch, slice(1, None))
    outputs = unroll(model, batch, slice(None))
    return jax.tree.map(lambda leaf: leaf[:-1], outputs), jax.tree.map(lambda leaf: leaf[1:], outputs)


def action_values(model: Module, outputs: Outputs, action: jax.Array | None = None) -> jax.Array:
    """Each critic's value of `action`, as [T, B, critics]. For Discrete actions, of all: [T, B, critics, actions]."""
    if outputs.features is None or not hasattr(model, "action_values"):
        raise ConfigError(
            "this loss needs a network that returns Outputs(features=...), "
            "and has a method action_values(features, action)"
        )
    length = len(jax.tree.leaves(outputs.features)[0])
    values: jax.Array = model.action_values(*jax.tree.map(_as_rows, (outputs.features, action)))
    if values.ndim != (3 if action is None else 2):
        wanted = "[N, critics, actions]" if action is None else "[N, critics]"
        raise ConfigError(f"action_values must return the shape {wanted}, not {list(values.shape)}")
    return values.reshape(length, -1, *values.shape[1:])


def _all_at_once(model: Module, inputs: Tree, timeline: Timeline | None, columns: int) -> Outputs:
    obs, mask = jax.tree.map(_as_rows, inputs)
    outputs = _call(model, obs, timeline, mask)
    return Outputs(*jax.tree.map(lambda leaf: leaf.reshape(-1, columns, *leaf.shape[1:]), outputs))


def _as_rows(leaf: jax.Array) -> jax.Array:
    return leaf.reshape(-1, *leaf.shape[2:])


def _call(model: Module, obs: Tree, state: Tree, mask: Tree) -> Outputs:
    """The only place where a network is called, whether to act or to learn."""
    outputs = model(Inputs(obs, state))
    if not isinstance(outputs, Outputs):
        raise ConfigError(f"a network must return flowrl.Outputs(...), not {type(outputs).__name__}")
    if outputs.value is not None and jnp.ndim(outputs.value) != 1:
        raise ConfigError(f"a network's value must have the shape [N], not {list(jnp.shape(outputs.value))}")
    given = state.start if isinstance(state, Timeline) else state
    if jax.tree.structure(outputs.state) != jax.tree.structure(given):  # type: ignore[operator]
        raise ConfigError(
            "a recurrent network needs an initial_state() method, and must return Outputs(state=...) "
            "with the same structure"
        )
    if mask is None:
        return outputs
    return outputs._replace(
        distribution=None if outputs.distribution is None else outputs.distribution.masked(mask),
        q=None if outputs.q is None else jnp.where(mask, outputs.q, MASKED_LOGIT),
    )
