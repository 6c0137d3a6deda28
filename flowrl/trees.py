"""Nested dicts and tuples of arrays, for code that must not load JAX."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
"""A NumPy array of any dtype."""

Tree: TypeAlias = Any
"""An array, or dicts, lists and tuples of trees. A user's space or network decides its form, so it is unchecked."""

State: TypeAlias = Any
"""What `get_state()` returns: numbers, text, arrays and batches, in dicts and lists. Only its owner knows its form."""

_SEQUENCES = (tuple, list)
_BRANCHES = (dict, *_SEQUENCES)


class Withheld:
    """Stands in a tree for an array that cannot be handed on. It is no leaf, and computing with it raises `reason`."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise ValueError(self.reason)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") or name == "aval" else ValueError(self.reason)

    __array__ = __jax_array__ = __getitem__ = __len__ = __neg__ = __abs__ = __invert__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __xor__ = __rshift__ = __lshift__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rand__ = _refuse
    __hash__ = object.__hash__


def map_leaves(function: Callable[..., Tree], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to the matching leaves of trees that have one structure."""
    if type(tree) is np.ndarray:
        return function(tree, *others)
    if isinstance(tree, dict):
        if not others:  # Most trees are one dict of arrays, and this runs many times for each batch.
            return {k: function(v) if type(v) is np.ndarray else map_leaves(function, v) for k, v in tree.items()}
        return {key: map_leaves(function, part, *[o[key] for o in others]) for key, part in tree.items()}
    if isinstance(tree, _SEQUENCES):
        parts = [map_leaves(function, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    return tree if isinstance(tree, Withheld) else function(tree, *others)


def map_named_leaves(function: Callable[[str, Tree], Tree], tree: Tree, path: str = "") -> Tree:
    """Applies `function` to each leaf's path and value."""
    if type(tree) is np.ndarray:
        return function(path, tree)
    paths = (name for name, _ in named_leaves(tree, path))
    return map_leaves(lambda leaf: function(next(paths), leaf), tree)


def named_leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    """Yields every leaf with its path, such as `obs/position`."""
    if not isinstance(tree, _BRANCHES):
        yield path, tree
        return
    for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
        name = f"{path}/{key}" if path else str(key)
        if isinstance(part, _BRANCHES):
            yield from named_leaves(part, name)
        else:
            yield name, part
