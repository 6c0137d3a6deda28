"""Says what to install when an optional part of flowrl is missing."""

from __future__ import annotations

import importlib
from types import ModuleType

from flowrl.errors import ConfigError


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Imports a module that comes with one of flowrl's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{purpose} needs flowrl's extra {extra!r}; install it from your clone: "
            f"pip install '/path/to/flowrl[{extra}]'"
        ) from error
