"""Finds the arrays that a network keeps outside of `nnx.Variable`s.

A network is built under tracing, where Flax takes a `jnp` array for a static attribute, and would keep the tracer.
"""

from __future__ import annotations

import functools
import inspect

import jax
from flax import nnx

SEARCH_DEPTH = 4


def adopt_arrays(module: nnx.Module) -> None:
    """Makes data of each attribute that holds a traced array, alone or in lists, tuples and dicts."""
    for _, node in _nodes(module):
        for name, value in list(vars(node).items()):
            if any(isinstance(leaf, jax.core.Tracer) for leaf in _leaves(value)):
                setattr(node, name, nnx.data(value))


def hidden_arrays(module: nnx.Module) -> list[str]:
    """The attributes with a traced array where Flax cannot reach it, as in a function's closure."""
    return [
        "/".join(map(str, (*path, name)))
        for path, node in _nodes(module)
        for name, value in vars(node).items()
        if any(_holds_tracer(part, SEARCH_DEPTH) for leaf in _leaves(value) for part in _parts(leaf))
    ]


def _nodes(module: nnx.Module) -> list[tuple[tuple[object, ...], nnx.Pytree]]:
    return [(path, node) for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Pytree)]


def _leaves(value: object) -> list[object]:
    """Without those of submodules and variables, which Flax looks after."""
    leaves = jax.tree.leaves(value, is_leaf=lambda part: isinstance(part, nnx.Pytree | nnx.Variable))
    return [leaf for leaf in leaves if not isinstance(leaf, nnx.Pytree | nnx.Variable)]


def _holds_tracer(value: object, depth: int) -> bool:
    return any(
        isinstance(leaf, jax.core.Tracer) or (depth > 0 and any(_holds_tracer(p, depth - 1) for p in _parts(leaf)))
        for leaf in _leaves(value)
    )


def _parts(value: object) -> list[object]:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.isfunction(value):
        return [value.__defaults__, *inspect.getclosurevars(value).nonlocals.values()]
    if isinstance(value, type | jax.core.Tracer) or inspect.ismodule(value):
        return []
    return list(getattr(value, "__dict__", {}).values())
