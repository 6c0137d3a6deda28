"""Finds what `module:name` stands for."""

from __future__ import annotations

import importlib
import os
import sys
import types

from flowrl.errors import ConfigError, suggest


def import_module(name: str) -> types.ModuleType:
    """Imports a module, which may lie in the current directory."""
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise ConfigError(f"{name!r} is not a module's name; for my_code.py write my_code:name")
    if os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is not None and f"{name}.".startswith(f"{error.name}."):
            raise ConfigError(f"there is no module {name!r}, installed or in the current directory") from None
        raise


def import_object(path: str) -> object:
    """The object that `module:name` stands for."""
    module_name, _, name = path.partition(":")
    module = import_module(module_name)
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise ConfigError(f"the module {module_name!r} has no {name!r}; {suggest(name, public)}")
    return getattr(module, name)


def import_path(value: object) -> str | None:
    """The `module:name` by which another process finds a class or a function, or None if there is none."""
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    if module == "__main__":  # In another process, that is another script.
        return None
    return f"{module}:{name}" if getattr(sys.modules.get(module), name, None) is value else None
