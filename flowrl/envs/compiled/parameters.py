"""Which attributes of a compiled env are arguments of its compiled code."""

from __future__ import annotations

import copy
import inspect
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from flowrl.envs.compiled.protocol import JaxEnv
from flowrl.envs.compiled.purity import bound_attribute
from flowrl.envs.multi_agent import no_attribute
from flowrl.errors import ConfigError, check_count, quoted
from flowrl.trees import Tree

Parameters: TypeAlias = dict[str, Tree]
"""The float attributes by name, and the time limit."""

LIMIT = "max_episode_steps"
NO_LIMIT = 2**31 - 1


def parameters_of(env: JaxEnv, label: str) -> Parameters:
    found = {name: inspect.getattr_static(env, name) for name in dir(env) if not name.startswith("_")}
    floats = {name: _as_float(value) for name, value in found.items() if _is_float(value)}
    limit = NO_LIMIT if env.max_episode_steps is None else check_count(label, LIMIT, env.max_episode_steps)
    return {**floats, LIMIT: np.array(min(limit, NO_LIMIT), np.int32)}


def with_parameters(env: JaxEnv, parameters: Parameters) -> JaxEnv:
    """A copy of the env that has these values, which may be traced."""
    twin = copy.copy(env)
    vars(twin).update(parameters)
    if env.max_episode_steps is None:
        vars(twin)[LIMIT] = None
    return twin


def set_attribute(env: JaxEnv, name: str, value: object) -> bool:
    """Returns whether compiled code has to be made anew, because it holds the old value as a constant."""
    if not hasattr(env, name):
        raise no_attribute(env, name)
    if name != LIMIT and (bound := bound_attribute(env)) is not None:
        raise ConfigError(
            f"set_env_params: {type(env).__name__}.{bound} is a function that holds the env itself, so it would keep "
            f"the old value of {name!r}; make it a method, with no jax.jit of its own"
        )
    old = inspect.getattr_static(env, name)
    if name == LIMIT:
        is_constant = (old is None) != (value is None)
    elif _is_float(old) and not name.startswith("_"):
        if np.asarray(value).dtype.kind not in "biuf":
            raise ConfigError(f"set_env_params: {name!r} holds floats, so it cannot be {quoted(value)}")
        value = np.asarray(value, np.asarray(old).dtype)
        is_constant = value.shape != np.shape(old)
    else:
        is_constant = not _equal(getattr(env, name), value)
    object.__setattr__(env, name, copy.deepcopy(value))  # The env may be a frozen dataclass.
    return is_constant


def _is_float(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return bool(jnp.issubdtype(value.dtype, np.floating))
    return isinstance(value, float)


def _as_float(value: Tree) -> Tree:
    return np.asarray(value, jax.dtypes.canonicalize_dtype(np.asarray(value).dtype))


def _equal(one: Tree, other: Tree) -> bool:
    (leaves, layout), (others, other_layout) = jax.tree.flatten(one), jax.tree.flatten(other)
    return bool(layout == other_layout) and all(map(np.array_equal, leaves, others))  # type: ignore[operator]
