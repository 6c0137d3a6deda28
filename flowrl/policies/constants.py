"""Names a network's arrays, and finds those that it keeps outside of `nnx.Variable`s.

A network is built under tracing, where Flax takes a `jnp` array for a static attribute, and would keep the tracer.
"""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import types
from collections.abc import Iterator, Sequence

import jax
from flax import nnx

from flowrl.policies.jax_compat import Tracer

SEARCH_DEPTH = 4
"""How far into closures and plain objects the search goes. It only serves to name an attribute in an error."""


def adopt_arrays(module: nnx.Module) -> None:
    """Makes data of each attribute that holds a traced array, alone or in lists, tuples and dicts."""
    for _, node in _nodes(module):
        for name, value in list(vars(node).items()):
            if any(isinstance(leaf, Tracer) for leaf in _leaves(value)):
                setattr(node, name, nnx.data(value))


def hidden_arrays(module: nnx.Module) -> list[str]:
    """The attributes with a traced array where Flax cannot reach it, as in a function's closure."""
    return [
        "/".join(map(str, (*path, name)))
        for path, node in _nodes(module)
        for name, value in vars(node).items()
        if any(map(_hides_tracer, _leaves(value)))
    ]


def leaf_paths(leaves: Sequence[tuple[Sequence[object], object]]) -> list[str]:
    """Each leaf's attributes and keys. The leaves of a variable that holds a list or a tuple are also numbered."""
    names = ["/".join(str(key.key) for key in keys if isinstance(key, jax.tree_util.DictKey)) for keys, _ in leaves]
    numbers = {name: itertools.count() for name, count in collections.Counter(names).items() if count > 1}
    return [f"{name}/{next(numbers[name])}" if name in numbers else name for name in names]


def _nodes(module: nnx.Module) -> list[tuple[tuple[object, ...], nnx.Pytree]]:
    return [(path, node) for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Pytree)]


def _leaves(value: object) -> list[object]:
    """Without those of submodules and variables, which Flax looks after."""
    leaves = jax.tree.leaves(value, is_leaf=lambda part: isinstance(part, nnx.Pytree | nnx.Variable))
    return [leaf for leaf in leaves if not isinstance(leaf, nnx.Pytree | nnx.Variable)]


def _hides_tracer(value: object) -> bool:
    level, seen = [value], set[int]()
    for _ in range(SEARCH_DEPTH):
        found = {id(part): part for whole in level for part in _parts(whole) if id(part) not in seen}
        level = list(found.values())
        if any(isinstance(part, Tracer) for part in level):
            return True
        seen.update(found)
    return False


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple):
        yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.FunctionType):
        yield from value.__defaults__ or ()
        yield from gc.get_referents(*value.__closure__ or ())  # Unlike cell_contents, it skips empty cells.
    elif not isinstance(value, type | types.ModuleType | Tracer | nnx.Pytree | nnx.Variable):
        yield from getattr(value, "__dict__", {}).values()
