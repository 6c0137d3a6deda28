"""Nested dicts and tuples of arrays, for code that must not load JAX."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Tree: TypeAlias = Any
"""An array, or dicts, lists and tuples of trees."""


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to the matching leaves of trees that have one structure."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, part, *[o[key] for o in others]) for key, part in tree.items()}
    if isinstance(tree, tuple | list):
        parts = [map_leaves(function, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    return function(tree, *others)


def named_leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every leaf with its path, such as `obs/position`."""
    if isinstance(tree, dict | tuple | list):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from named_leaves(part, f"{path}/{key}" if path else str(key))
    else:
        yield path, tree
