"""What all stored formats share: a version, and the refusal of a newer one."""

from __future__ import annotations

from flowrl.errors import ConfigError


def refuse_newer(source: object, version: int, newest: int) -> None:
    """Raises `ConfigError` if `source` was stored in a version after the newest that this flowrl reads."""
    if version > newest:
        raise ConfigError(f"{source} has format version {version}, and this flowrl reads {newest}; upgrade flowrl")
