"""Nested dicts and tuples of arrays, for code that must not load JAX."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

Tree: TypeAlias = Any
"""An array, or dicts, lists and tuples of trees."""

_SEQUENCES = (tuple, list)
_BRANCHES = (dict, *_SEQUENCES)


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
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
    return function(tree, *others)


def named_leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Any]]:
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
