"""Lays one source of settings over another, so that no key of a mapping is lost without a word."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

logger = logging.getLogger("flowrl")


def merge_settings(sources: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each source wins over those before it, and mappings merge key by key, at any depth.

    Two things replace a mapping, with a warning that names the keys that go: an empty mapping, and the `env_kwargs`
    of a source that also names another env.
    """
    merged: dict[str, Any] = {}
    for source in sources:
        if "env_kwargs" in source and "env" in merged and source.get("env", merged["env"]) != merged["env"]:
            merged.pop("env_kwargs", None)
        merged = _merge(merged, source)
    if lost := dict.fromkeys(key for source in sources for key in _lost_keys(source, merged)):
        logger.warning("dropped %s: a later setting replaces the whole mapping", ", ".join(lost))
    return merged


def _merge(base: Mapping[Any, Any], override: Mapping[Any, Any]) -> dict[Any, Any]:
    merged = dict(base)
    for key, value in override.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if both and value else value
    return merged


def _lost_keys(source: Mapping[Any, Any], merged: Mapping[Any, Any], path: str = "") -> Iterator[str]:
    for key, value in source.items():
        name = f"{path}[{key!r}]" if path else key
        if key not in merged:
            yield name
        elif isinstance(value, Mapping) and isinstance(merged[key], Mapping):
            yield from _lost_keys(value, merged[key], name)
