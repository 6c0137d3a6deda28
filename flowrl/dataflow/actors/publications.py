"""The values that are published to a group's actors, such as weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.actors.member import Sent
from flowrl.dataflow.actors.messages import Updates
from flowrl.dataflow.resource import Payload


@dataclasses.dataclass(slots=True)
class _Entry:
    version: int
    value: object
    packed: Shared | None = None


class Publications:
    """The newest value under each key. One is packed when an actor first lacks it, and only once.

    A value is for all actors, or is one actor's own until the next for all under its key.
    """

    def __init__(self, share: Callable[[object, str], Shared]) -> None:
        self._share = share
        self._entries: dict[tuple[str, int | None], _Entry] = {}  # By key and owner, oldest first.
        self._owners: dict[str, set[int]] = {}
        self._version = 0

    def add(self, key: str, value: object, owner: int | None = None) -> None:
        if owner is not None:
            self._owners.setdefault(key, set()).add(owner)
        else:
            for index in self._owners.pop(key, ()):
                del self._entries[key, index]
        self._version += 1
        self._entries.pop((key, owner), None)
        self._entries[key, owner] = _Entry(self._version, value)

    def common(self, key: str) -> Payload:
        """The newest value for all actors, or None."""
        return entry.value if (entry := self._entries.get((key, None))) else None

    def restore_common(self, prefix: str) -> None:
        """Ends the actors' own values under the keys that begin with `prefix`."""
        for key in [key for key in self._owners if key.startswith(prefix)]:
            self.add(key, self.common(key))

    def lacking(self, index: int, sent: Sent) -> Updates:
        """What is newer than the `sent` of this actor, which then counts it as sent."""
        if sent.published_version == self._version:
            return {}
        lacking: Updates = {}
        for (key, owner), entry in reversed(self._entries.items()):
            if entry.version <= sent.published_version:
                break
            if owner in (None, index) and key not in lacking:
                entry.packed = entry.packed or self._share(entry.value, f"the value published as {key!r}")
                lacking[key] = entry.version, entry.packed
        sent.published_version = self._version
        return dict(reversed(lacking.items()))
