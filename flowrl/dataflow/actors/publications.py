"""The values that are published to a group's actors, such as weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.actors.member import Sent
from flowrl.dataflow.actors.messages import Updates


@dataclasses.dataclass(slots=True)
class _Entry:
    version: int
    value: object
    packed: Shared | None = None


class Publications:
    """The newest value under each key. One is packed when an actor first lacks it, and only once."""

    def __init__(self, share: Callable[[object, str], Shared]) -> None:
        self._share = share
        self._entries: dict[str, _Entry] = {}  # Oldest first.
        self._version = 0

    def add(self, key: str, value: object) -> None:
        self._version += 1
        self._entries.pop(key, None)
        self._entries[key] = _Entry(self._version, value)

    def lacking(self, sent: Sent) -> Updates:
        """What is newer than `sent`, which then counts it as sent."""
        if sent.published_version == self._version:
            return {}
        lacking = []
        for key, entry in reversed(self._entries.items()):
            if entry.version <= sent.published_version:
                break
            entry.packed = entry.packed or self._share(entry.value, f"the value published as {key!r}")
            lacking.append((key, (entry.version, entry.packed)))
        sent.published_version = self._version
        return dict(reversed(lacking))
