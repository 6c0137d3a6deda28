"""The policies on a worker whose envs have many agents."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.resource import Payload
from flowrl.envs.interfaces import Agent
from flowrl.errors import ConfigError, suggest
from flowrl.policies.inference.runner import LoadedWeights, PolicyRunner
from flowrl.policies.roster import LISTING_PREFIX, MATCH_DATA_KEY, Listing, PolicySet, Roster
from flowrl.policies.weights import Params
from flowrl.rollout.context import WorkerContext
from flowrl.rollout.statistics import Statistics
from flowrl.trees import Array


class Cached(NamedTuple):
    listing: Listing
    params: Params
    loaded: LoadedWeights


class PolicyCache:
    """Knows all of a store's policies, and keeps the weights of the most recently used. See `SinglePolicy`.

    It fetches a policy's weights only when that plays. A policy in a running episode is never evicted, so those
    can take the cache past its size.

    Attributes:
        rows: How many agents one call of a runner acts for.
        runners: By kind.
        levels: By kind, this request's exploration levels, one for each env.
        entries: The cached policies, least recently used first.
        on_removal: Called with the name of a policy that the store has removed.
    """

    def __init__(self, context: WorkerContext, store: PolicySet) -> None:
        spec = context.spec
        self.kinds = store.kinds
        # In a turn-based env, only one agent acts at a time.
        self.rows = max(spec.num_envs, spec.columns) if spec.env.steps_per_round == 1 else spec.num_envs
        self.runners = {
            name: PolicyRunner(kind, self.rows, context.seed("actions", name), on_gpu=spec.act_on_gpu)
            for name, kind in self.kinds.items()
        }
        self.rng = np.random.default_rng(context.seed("matches"))
        self.listings: dict[str, Listing] = {}
        self.entries: collections.OrderedDict[str, Cached] = collections.OrderedDict()
        self.on_removal: Callable[[str], object] = lambda name: None
        self._context, self._store, self._match = context, store, spec.match or store.match
        self._playing: collections.Counter[str] = collections.Counter()
        self._statistics: dict[str, Statistics] = {}
        self._match_data: Mapping[str, object] = {}
        self._roster: Roster | None = None

    def receive(self, key: str, value: Payload) -> None:
        if key == MATCH_DATA_KEY:
            self._match_data, self._roster = value, None
        elif key.startswith(LISTING_PREFIX):
            self._set_listing(key.removeprefix(LISTING_PREFIX), value)

    def begin_request(self) -> Array:
        self.levels = {name: self._context.levels(kind.exploration) for name, kind in self.kinds.items()}
        return self._context.levels(self._store.exploration)

    def reseed(self) -> None:
        self.rng = np.random.default_rng(self._context.seed("matches"))
        for name, runner in self.runners.items():
            runner.seed_noise(self._context.seed("actions", name))

    def statistics(self, batch: Batch) -> object:
        if (name := batch.policy) not in self._statistics:
            self._statistics[name] = Statistics(self.kinds[self.listings[name].kind or ""])
        return (name, moments) if (moments := self._statistics[name].of(batch)) else None

    def match(self, agents: Sequence[Agent]) -> dict[Agent, str]:
        """Chooses a policy for each agent, which stays in the cache until `leave`."""
        self._roster = self._roster or Roster.of(self.listings, self._match_data)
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
        self._playing.update(names.values())
        return names

    def leave(self, name: str) -> None:
        self._playing[name] -= 1
        if not self._playing[name]:
            del self._playing[name]
            if name not in self.listings:
                self.entries.pop(name, None)

    def load(self, name: str, matched_as: Listing) -> Cached:
        """The newest weights. A policy that was removed plays its episodes out with the last that it had."""
        cached = self.entries.get(name)
        listing = self.listings.get(name) or (matched_as if cached is None else cached.listing)
        if cached is not None and cached.listing is listing:
            self.entries.move_to_end(name)
            return cached
        weights, counts = listing.weights(self.kinds), self._context.counts
        counts["worker_policy_loads"] += self.entries.pop(name, None) is None
        if listing.weights_ref is not None:
            counts["weights_bytes_sent"] += sum(leaf.nbytes for leaf in jax.tree.leaves(weights.arrays()))
        cached = self.entries[name] = Cached(listing, weights.params, self.runners[listing.kind or ""].load(weights))
        excess = len(self.entries) - self._store.cache_size
        for idle in [idle for idle in self.entries if idle not in self._playing][: max(0, excess)]:
            del self.entries[idle]
            counts["worker_policy_evictions"] += 1
        return cached

    def _set_listing(self, name: str, listing: Listing | None) -> None:
        """Takes a policy's newest version, or with None, its removal. It fetches nothing."""
        if listing is None or name not in self.listings:
            self._roster = None
        if listing is not None:
            self.listings[name] = listing
            return
        self.listings.pop(name, None)
        self._statistics.pop(name, None)
        self.on_removal(name)
        if name not in self._playing:
            self.entries.pop(name, None)
