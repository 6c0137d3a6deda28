"""Lays one source of settings over another, so that no key of a mapping is lost without a word."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence

from flowrl.errors import quoted
from flowrl.runs.config.options import STOP_CONDITIONS
from flowrl.runs.config.scalars import Settings, Value

logger = logging.getLogger("flowrl")


def merge_settings(sources: Sequence[Settings]) -> dict[str, Value]:
    """Each source wins over those before it, and mappings merge key by key, at any depth.

    Two things replace a mapping, with a warning that names the keys that go: an empty mapping, and the `env_kwargs`
    of a source that also names another env.
    """
    merged = _merge_all(sources)
    if lost := dict.fromkeys(key for source in sources for key in _lost_keys(source, merged)):
        logger.warning("dropped %s: a later setting replaces the whole mapping", ", ".join(lost))
    return merged


def merge_on_resume(preset: Settings, stored: Settings, file: Settings, flags: Settings) -> dict[str, Value]:
    """`merge_settings` for a resumed run. Whatever gives way, other than to a flag, is named in a warning."""
    given, stored = {*file, *flags}, dict(stored)
    if given.intersection(STOP_CONDITIONS):  # The old stop conditions have probably been reached.
        for key in sorted(set(STOP_CONDITIONS) - preset.keys()):
            if (limit := stored.pop(key, None)) is not None and key not in given:
                logger.warning("the resumed run drops its %s=%s, because another stop condition is given", key, limit)
    base = {**preset, **stored}  # The stored settings already hold what the run took from a preset.
    settings = merge_settings([base, file, flags])
    without_stored, without_file = _merge_all([preset, file, flags]), _merge_all([base, flags])
    if kept := [key for key in preset if settings[key] != without_stored[key]]:
        logger.warning("the resumed run keeps its own %s, not the preset's; flags can change that", ", ".join(kept))
    if reset := [key for key in stored if settings[key] not in (stored[key], without_file[key])]:
        changes = ", ".join(f"{key} from {quoted(stored[key])} to {quoted(settings[key])}" for key in reset)
        logger.warning("the config file changes the resumed run's %s; flags win over the file", changes)
    return settings


def _merge_all(sources: Sequence[Settings]) -> dict[str, Value]:
    merged: dict[str, Value] = {}
    for source in sources:
        if "env_kwargs" in source and "env" in merged and source.get("env", merged["env"]) != merged["env"]:
            merged.pop("env_kwargs", None)
        merged = _merge(merged, source)
    return merged


def _merge(base: Settings, override: Settings) -> dict[str, Value]:
    merged = dict(base)
    for key, value in override.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if both and value else value
    return merged


def _lost_keys(source: Settings, merged: Settings, path: str = "") -> Iterator[str]:
    for key, value in source.items():
        name = f"{path}[{key!r}]" if path else key
        if key not in merged:
            yield name
        elif isinstance(value, Mapping) and isinstance(merged[key], Mapping):
            yield from _lost_keys(value, merged[key], name)
