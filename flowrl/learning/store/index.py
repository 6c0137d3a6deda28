"""The bookkeeping of a `PolicyStore`: what has changed, where each policy's weights lie, and saving it all."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import logging
import types
import weakref
from collections.abc import Mapping
from typing import Protocol

from flowrl.dataflow.actors.executor import Executor, Shared
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.dataflow.actors.stash import Filed
from flowrl.errors import ConfigError, suggest
from flowrl.learning import fitting
from flowrl.learning.store.kinds import Kinds
from flowrl.learning.store.learner_cache import Entry, LearnerCache
from flowrl.policies.moments import Moments
from flowrl.policies.policy import Policy
from flowrl.policies.roster import LISTING_PREFIX, MATCH_DATA_KEY, Listing, Policies
from flowrl.policies.weights import Weights
from flowrl.trees import State
from flowrl.visibility import internal

logger = logging.getLogger("flowrl")


class RemoteLearners(Protocol):
    """Actors that train a store's policies in its place."""

    def restart_learner(self, name: str) -> None:
        """Makes a policy's learner start again from what the store has."""

    def collect_states(self) -> None:
        """Hands every learner's current state to the store."""


class PolicyIndex(Policies):
    """A change costs the same however many policies there are, and publishing one never loads a learner."""

    def __init__(self, name: str, kinds: Kinds, cache_size: int) -> None:
        super().__init__(name)
        self.cache_size = cache_size
        self.updates = self.target_updates = 0
        self._kinds = kinds
        self._home: Executor = InlineExecutor()  # Where the weights lie that workers fetch.
        self._declared: dict[str, Listing] = {}  # What each run begins with.
        self._entries: dict[str, Entry] = {}
        self._match_data: Mapping[str, State] = {}
        self._first_match_data: Mapping[str, State] = {}

    @property
    def kinds(self) -> Mapping[str, Policy]:
        """The `Policy` of each kind, by its name."""
        return self._kinds.policies

    @property
    def match_data(self) -> Mapping[str, State]:
        """What the `match` function finds in `roster.data`.

        To change it, assign a whole new mapping. Workers get the new value with their next request. Checkpoints
        hold it, so keep to numbers, text and arrays, in dicts and lists.
        """
        return types.MappingProxyType(self._match_data)

    @match_data.setter
    def match_data(self, data: Mapping[str, State]) -> None:
        self._match_data = copy.deepcopy(dict(data))
        if self.running:
            self._announce(MATCH_DATA_KEY)
        else:
            self._first_match_data = self._match_data

    def start(self) -> None:
        self.updates = self.target_updates = 0
        self._entries, self._removed = {}, set[str]()
        self._cache = LearnerCache(self.cache_size, self._kinds, self._listing)
        self._changes: dict[str, int] = {}  # Oldest first.
        self._serials, self._numbers = itertools.count(1), itertools.count()
        self._sent: weakref.WeakKeyDictionary[ActorGroup, int] = weakref.WeakKeyDictionary()
        self._home = InlineExecutor()
        self._remote: RemoteLearners | None = None
        self._target_every_updates: int | None = None
        self._kinds.start()
        self.match_data = self._first_match_data
        for name, listing in self._declared.items():
            self._enter(name, listing)

    def close(self) -> None:
        if not (home := self._home).inline:
            try:
                with contextlib.suppress(Exception):  # Ray may be gone, and the run's outcome must not be hidden.
                    self._move_to(InlineExecutor())
            finally:
                home.close()

    def publish(self, workers: ActorGroup) -> None:
        if self._home.inline and not workers.executor.inline:  # Actors cannot fetch weights from the driver's disk.
            workers.executor.open()
            self._move_to(workers.executor)
        sent = self._sent.get(workers, 0)
        for key in list(itertools.takewhile(lambda key: self._changes[key] > sent, reversed(self._changes)))[::-1]:
            workers.publish(key, self._value(key))
        self._sent[workers] = self._changes[next(reversed(self._changes))]

    def forget(self, workers: ActorGroup) -> None:
        self._sent.pop(workers, None)

    def receive(self, message: tuple[str, dict[str, Moments]]) -> None:
        if (entry := self._entries.get(message[0])) is not None and entry.policy is not None:
            entry.policy.receive(message[1])

    @internal
    def hand_over(self, learners: RemoteLearners) -> Mapping[str, Entry]:
        """Hands the trainable policies over to learner actors. Returns the entries, as they go on changing."""
        self._remote = learners
        return self._entries

    @internal
    def take_progress(self, name: str, weights: Weights, saved: Shared | None) -> None:
        """Takes a learner actor's newest weights, and perhaps its whole state."""
        self._list(name, weights)
        self._advance(name, weights.version)
        self._entries[name].saved = saved or self._entries[name].saved

    def get_state(self) -> State:
        if self._remote is not None:
            self._remote.collect_states()
        return {
            "policies": [self._saved(name, entry) for name, entry in self._entries.items()],
            "removed": sorted(self._removed),
            "updates": self.updates,
            "match_data": self._match_data,
        }

    def check_state(self, state: State) -> None:
        for saved in [saved for saved in state["policies"] if saved["kind"] is not None]:
            try:
                kind = self.kinds[self._kinds.choose(saved["kind"])]
                kind.check_state(saved["moments"])
                if saved["weights"] is not None:
                    fitting.check_params(kind.model, saved["weights"]["params"])
                if saved["learner"] is not None and kind.name in self._kinds.learners:
                    self._kinds.learners[kind.name].check_state(saved["learner"])
            except ConfigError as error:
                raise ConfigError(f"the policy {saved['name']!r}: {error}") from error

    def set_state(self, state: State) -> None:
        """The saved policies come first, and then any that the plan has gained since."""
        names = {saved["name"] for saved in state["policies"]}
        gained = {name: entry.listing for name, entry in self._entries.items() if name not in names}
        for name in list(self._entries):
            self._drop(name)
        self._removed = set(state["removed"])
        for saved in state["policies"]:
            self._restore(saved)
        gained = {name: listing for name, listing in gained.items() if name not in self._removed}
        for name, listing in gained.items():
            self._enter(name, listing)
        if fresh := [name for name, listing in gained.items() if listing.script is None]:
            logger.warning("%s: these are not in the checkpoint, and start fresh: %s", self.name, ", ".join(fresh))
        self.updates, self.match_data = state["updates"], state["match_data"]

    def _saved(self, name: str, entry: Entry) -> State:
        listing = self._listing(name)
        return {
            "name": name,
            "kind": listing.kind,
            "trainable": listing.trainable,
            "seed": listing.seed,
            "updates": entry.updates,
            "moments": None if entry.policy is None else entry.policy.get_state(),
            "weights": None if listing.weights_ref is None else vars(listing.weights_ref.get()),
            "learner": self._cache.state(name, entry),
        }

    def _restore(self, saved: State) -> None:
        name = saved["name"]
        if saved["kind"] is None:
            if (declared := self._declared.get(name)) is not None and declared.script is not None:
                self._enter(name, declared)
            else:
                logger.warning("the scripted policy %r is code, and was not saved; add it before the run", name)
            return
        weights_ref = None if saved["weights"] is None else self._home.stash(Weights(**saved["weights"]))
        listing = Listing(
            kind=saved["kind"], number=0, trainable=saved["trainable"], seed=saved["seed"], weights_ref=weights_ref
        )
        entry = self._enter(name, listing)
        assert entry.policy is not None
        entry.policy.set_state(saved["moments"])
        entry.updates, entry.saved = saved["updates"], None if saved["learner"] is None else Filed(saved["learner"])
        self._restart_remote(name)

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise ConfigError(f"{self.name} has no policy {name!r}; {suggest(name, self._entries)}")
        return self._entries[name]

    def _enter(self, name: str, listing: Listing) -> Entry:
        number = self._entries[name].listing.number if name in self._entries else next(self._numbers)
        policy = None if listing.kind is None else self._kinds.new_policy(listing.kind, name)
        entry = self._entries[name] = Entry(dataclasses.replace(listing, number=number), policy)
        self._announce(LISTING_PREFIX + name)
        self._restart_remote(name)
        return entry

    def _drop(self, name: str) -> None:
        del self._entries[name]
        self._cache.held.pop(name, None)
        self._removed.add(name)
        self._announce(LISTING_PREFIX + name)

    def _restart_remote(self, name: str) -> None:
        if self._remote is not None and self._entries[name].listing.trainable:
            self._remote.restart_learner(name)

    def _advance(self, name: str, updates: int) -> None:
        entry = self._entries[name]
        self.updates += max(0, updates - entry.updates)  # A learner that was lost comes back from an earlier state.
        if every := self._target_every_updates:
            self.target_updates += max(0, updates // every - entry.updates // every)
        if updates != entry.updates:
            self._note(LISTING_PREFIX + name)
        entry.updates = updates

    def _listing(self, name: str) -> Listing:
        """The current one. Only a learner in the cache can be ahead of its listing."""
        entry = self._entries[name]
        if entry.ahead:
            entry.listing = dataclasses.replace(
                entry.listing, weights_ref=self._home.stash(self._cache.held[name][1].weights())
            )
            entry.ahead = False
        return entry.listing

    def _list(self, name: str, weights: Weights) -> None:
        entry = self._entries[name]
        entry.listing = dataclasses.replace(entry.listing, weights_ref=self._home.stash(weights))
        self._note(LISTING_PREFIX + name)

    def _move_to(self, executor: Executor) -> None:
        self._home = executor
        for name, entry in self._entries.items():
            if entry.listing.weights_ref is not None:
                self._list(name, entry.listing.weights_ref.get())

    def _value(self, key: str) -> object:
        name = key.removeprefix(LISTING_PREFIX)
        return self._match_data if key == MATCH_DATA_KEY else self._listing(name) if name in self._entries else None

    def _announce(self, key: str) -> None:
        """Tells the workers now. If they went on with a policy that is gone, nothing would be broadcast again."""
        self._note(key)
        for workers in [workers for workers in self._sent if workers.running]:
            workers.publish(key, self._value(key))

    def _note(self, key: str) -> None:
        self._changes.pop(key, None)
        self._changes[key] = next(self._serials)
