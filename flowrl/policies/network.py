"""The contract between flowrl and a network, and the code that runs one over a batch.

A network is a Flax NNX module, made by `network(observation_space, action_space, rngs)`. It is called with
`Inputs` for one step of N rows, and returns `Outputs`. A recurrent one also has `initial_state()`, which
returns one row's state. flowrl resets that state between episodes and applies action masks, so that no
network has to.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import jax
import jax.numpy as jnp
from flax import nnx

from flowrl.batch import Batch
from flowrl.errors import ConfigError
from flowrl.policies.distributions import MASKED_LOGIT

Network: TypeAlias = Callable[[gym.Space[Any], gym.Space[Any], nnx.Rngs], nnx.Module]


class Inputs(NamedTuple):
    """What a network gets for one step.

    Attributes:
        obs: [N, ...] float32, encoded and normalized, in the observation space that the network was made with.
        state: The recurrent state, [N, ...] in each array, or None for a network without memory.
    """

    obs: Any
    state: Any = None


class Outputs(NamedTuple):
    """What a network returns. Set the fields that your loss and exploration read.

    Attributes:
        distribution: Over actions. For a Box, the range -1 to 1 stands for the space's bounds.
        value: [N], the state's value.
        q: [N, actions], each action's value.
        state: The next recurrent state.
        extra: Any other arrays, [N, ...], for a loss of your own.
    """

    distribution: Any = None
    value: Any = None
    q: Any = None
    state: Any = None
    extra: Any = None


def is_recurrent(model: Any) -> bool:
    return hasattr(model, "initial_state")


def step(model: Any, obs: Any, *, state: Any = None, is_first: Any = None, mask: Any = None) -> Outputs:
    """Calls the network for one step: resets the state where an episode begins, and applies the mask."""
    if state is not None:
        state = reset_state(model, state, is_first)
    outputs = model(Inputs(obs, state))
    if not isinstance(outputs, Outputs):
        raise ConfigError(f"a network must return flowrl.Outputs(...), not {type(outputs).__name__}")
    if outputs.value is not None and jnp.ndim(outputs.value) != 1:
        raise ConfigError(f"a network's value must have the shape [N], not {list(jnp.shape(outputs.value))}")
    if jax.tree.structure(outputs.state) != jax.tree.structure(state):  # type: ignore[operator]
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


def reset_state(model: Any, state: Any, is_first: Any) -> Any:
    """Puts the initial state in the rows that begin an episode."""

    def reset(initial: jax.Array, current: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(is_first, range(1, current.ndim)), initial, current)

    return jax.tree.map(reset, model.initial_state(), state)


def unroll(model: Any, batch: Batch, rows: slice = slice(None, -1)) -> Outputs:
    """Runs the network over a batch's observations. Each output then has the shape [time, B, ...].

    Args:
        model: The network.
        batch: As a loss gets it.
        rows: Which of the T + 1 observations to return outputs for. By default, the T that were acted on;
            `slice(1, None)` gives their successors and `slice(None)` gives all.
    """
    inputs = (batch.obs, batch["action_mask"] if "action_mask" in batch else None)  # noqa: SIM401
    if is_recurrent(model):

        def advance(state: Any, row: Any) -> tuple[Any, Outputs]:
            (obs, mask), is_first = row
            stepped = step(model, obs, state=state, is_first=is_first, mask=mask)
            return stepped.state, stepped

        first_state = jax.tree.map(lambda states: states[0], batch.state)
        _, outputs = jax.lax.scan(advance, first_state, (inputs, batch.is_first))
        return Outputs(*jax.tree.map(lambda leaf: leaf[rows], outputs))
    obs, mask = jax.tree.map(lambda leaf: leaf[rows].reshape(-1, *leaf.shape[2:]), inputs)
    outputs = step(model, obs, mask=mask)
    return Outputs(*jax.tree.map(lambda leaf: leaf.reshape(-1, batch.columns, *leaf.shape[1:]), outputs))
