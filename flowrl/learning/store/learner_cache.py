"""A bounded cache of learners, with the states of the others on disk."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.actors.stash import Filed
from flowrl.learning.learner import Learner
from flowrl.learning.store.kinds import Kinds
from flowrl.policies.policy import Policy
from flowrl.policies.roster import Listing
from flowrl.trees import State


@dataclasses.dataclass
class Entry:
    """What a store always has in memory of a policy.

    Attributes:
        policy: Its name and normalizers. None if it is scripted.
        saved: Its learner's state while that is not in the cache, or None if it has never been trained.
        ahead: Whether its learner has been trained since the listing was made.
    """

    listing: Listing
    policy: Policy | None
    updates: int = 0
    saved: Shared | None = None
    ahead: bool = False


class LearnerCache:
    """Keeps the learners that were used last. All of one kind share that kind's compiled functions.

    Args:
        size: How many.
        kinds: What makes the learners.
        on_evict: Is told of an entry while its learner is still at hand.

    Attributes:
        counts: Its loads and evictions.
    """

    def __init__(self, size: int, kinds: Kinds, on_evict: Callable[[str], object]) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self.held: collections.OrderedDict[str, tuple[Entry, Learner]] = collections.OrderedDict()
        self._size, self._kinds, self._on_evict = size, kinds, on_evict

    def take(self, name: str, entry: Entry) -> Learner:
        if name not in self.held:
            while len(self.held) >= self._size:
                self.evict(next(iter(self.held)))
            assert entry.policy is not None
            self.held[name] = entry, self._kinds.new_learner(entry.listing, entry.policy, entry.saved)
            entry.saved = None
            self.counts["policy_loads"] += 1
        self.held.move_to_end(name)
        return self.held[name][1]

    def evict(self, name: str) -> None:
        self._on_evict(name)
        entry, learner = self.held[name]
        entry.saved = Filed(learner.get_state())
        del self.held[name]  # Only now, so that a full disk loses nothing.
        self.counts["policy_evictions"] += 1

    def state(self, name: str, entry: Entry) -> State:
        """A learner's state, wherever it is. It changes nothing in the cache."""
        if name in self.held:
            return self.held[name][1].get_state()
        return None if entry.saved is None else entry.saved.get()
