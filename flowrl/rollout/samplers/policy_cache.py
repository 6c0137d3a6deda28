"""The policies on one worker: all their listings, and a bounded cache of the weights that it plays with."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from flowrl.envs.multi_agent import Agent
from flowrl.errors import ConfigError, suggest
from flowrl.policies import backend
from flowrl.policies.roster import Listing, Match, PolicySet, Roster


class Loaded(NamedTuple):
    """A policy's weights on the CPU device."""

    listing: Listing
    version: int
    params: Any
    scales: Any


class PolicyCache:
    """Fetches a policy's weights only when it plays, and keeps those of the most recently used.

    A policy in a running episode is never evicted, so those can take the cache past its size.

    Attributes:
        counts: Loads, evictions and bytes, for the worker to report.
    """

    def __init__(self, cast: PolicySet, match: Match, seed: Callable[[], int]) -> None:
        self.listings: dict[str, Listing] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self._cast = cast
        self._match = match
        self._cache: collections.OrderedDict[str, Loaded] = collections.OrderedDict()
        self._seated: collections.Counter[str] = collections.Counter()
        self._data: Mapping[str, Any] = {}
        self._roster: Roster | None = None
        self._seed = seed
        self.reseed()

    def reseed(self) -> None:
        self.rng = np.random.default_rng(self._seed())

    def set_listing(self, name: str, listing: Listing | None) -> None:
        """Takes a policy's newest version, or with None, its removal. It fetches nothing."""
        if listing is None or name not in self.listings:
            self._roster = None
        if listing is not None:
            self.listings[name] = listing
        elif self.listings.pop(name, None) is not None and name not in self._seated:
            self._cache.pop(name, None)

    def set_data(self, data: Mapping[str, Any]) -> None:
        self._data, self._roster = data, None

    def match(self, agents: Sequence[Agent]) -> dict[Agent, str]:
        """Chooses a policy for each agent, which stays in the cache until `leave`."""
        self._roster = self._roster or Roster.of(self.listings, self._data)
        matched = self._match(agents, self.rng, self._roster)
        for agent in agents:
            if not isinstance(matched, Mapping) or agent not in matched:
                raise ConfigError(f"match must return a dict with a policy's name for {agent!r}, not {matched!r}")
            if (name := matched[agent]) not in self.listings:
                raise ConfigError(
                    f"match chose {name!r} for {agent!r}, but there is no such policy; "
                    f"{suggest(str(name), self.listings)}"
                )
        names = {agent: str(matched[agent]) for agent in agents}
        self._seated.update(names.values())
        return names

    def leave(self, name: str) -> None:
        self._seated[name] -= 1
        if not self._seated[name]:
            del self._seated[name]
            if name not in self.listings:
                self._cache.pop(name, None)

    def load(self, name: str, seated_as: Listing) -> Loaded:
        """The newest weights. A policy that was removed plays its episodes out with the last that it had."""
        loaded = self._cache.get(name)
        listing = self.listings.get(name) or (seated_as if loaded is None else loaded.listing)
        if loaded is None or loaded.listing is not listing:
            weights = listing.weights(self._cast.kinds)
            arrays = dict(weights.params), dict(weights.scales)
            self.counts["worker_policy_loads"] += loaded is None
            if listing.weights_ref is not None:
                self.counts["weights_bytes_sent"] += sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))
            loaded = self._cache[name] = Loaded(listing, weights.version, *backend.to_cpu(arrays))
            self._cache.move_to_end(name)
            self._evict()
        else:
            self._cache.move_to_end(name)
        return loaded

    def cached(self) -> list[str]:
        return list(self._cache)

    def _evict(self) -> None:
        excess = len(self._cache) - self._cast.cache_size
        for name in [name for name in self._cache if name not in self._seated][: max(0, excess)]:
            del self._cache[name]
            self.counts["worker_policy_evictions"] += 1
