"""The resource that holds many policies, at the cost of the few that are in use."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Self

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.stash import Filed
from flowrl.dataflow.context import Context, derive_seed
from flowrl.errors import ConfigError, check_count, suggest
from flowrl.learning.handle import LearnerHandle
from flowrl.learning.learner import Learner
from flowrl.learning.saved_policies import SavedPolicies, naming_misfit
from flowrl.learning.store.index import PolicyIndex
from flowrl.learning.store.kinds import Kinds, StoreHandle
from flowrl.learning.store.learner_cache import Entry
from flowrl.learning.trainer import Trainer
from flowrl.policies.moments import to_start_from
from flowrl.policies.policy import Policy
from flowrl.policies.roster import LISTING_PREFIX, Listing, Match, Roster, Script, match_by_name
from flowrl.policies.weights import Weights
from flowrl.trees import State
from flowrl.visibility import internal


class PolicyStore(PolicyIndex, Trainer):
    """Holds trainable, frozen and scripted policies, for envs with many agents.

    Rollout workers take a store in place of a `Policy`, and the training stages take it in place of a `Learner`.

    A *kind* is a `Learner` or `Policy` that serves as a pattern. All policies of one kind share its network, its loss
    and its compiled functions. The store begins with one trainable policy for each kind, under the kind's name. A
    change that is made before a run holds from the start of every run. A change during a run reaches each worker with
    its next request.

    Args:
        *kinds: For each kind of policy, a `Learner`, or just a `Policy` if nothing trains that kind.
        match: `match(agents, rng, roster)` returns a policy's name for each agent. It runs on a worker, at the start
            of each episode and again for any agent that joins later. By default an agent `red_1` gets the policy
            `red_1`, or else `red`, or else the only trainable policy.
        cache_size: How many policies the driver, and each worker, keeps in memory.
        seed: The seed for the policies' first weights.
        name: The name of this resource in the plan.

    Attributes:
        policy: The store itself, so that it can stand where a learner's policy is asked for.
        updates: The number of updates of all its policies together.

    Raises:
        ConfigError: There is no kind, two kinds have the same name, or a kind is a group of learners.

    **Memory.** The driver holds `cache_size` learners, and each policy's name and normalizers. The other learners'
    states lie in private files under `TMPDIR`. Only training loads a learner: broadcasts, evaluation, target updates,
    snapshots and reports do not.

    A worker holds the weights of `cache_size` policies, or of all the policies in its running episodes if those are
    more. It also holds a small record of every policy, and the rows of an unfinished fragment for each trainable policy
    that it has played. It fetches weights only when it plays them, from Ray's object store, or from files if it is
    inline. The weights of an untrained policy are only a seed. Two things are not bounded by the cache:

    - A checkpoint holds every policy's state and exported file in memory while it is written.
    - A replay buffer gives each policy the whole `capacity` and its own warm-up, and keeps a removed policy's rows.
      Fragments share no slots there, so `fragment_length` transitions take `fragment_length + n_step` slots.

    **Checkpoints.** A resumed run has the policies as the saved run left them, with their optimizers. Scripts are code,
    so they come back by name from those that the plan adds before the run. A policy that the checkpoint lacks starts
    fresh, with a warning. `init_from` takes the weights of the policies that both runs have.
    """

    holds_weights = True

    def __init__(
        self,
        *kinds: Learner | Policy,
        match: Match = match_by_name,
        cache_size: int = 16,
        seed: int = 0,
        name: str = "policies",
    ) -> None:
        super().__init__(name, Kinds(), check_count(name, "cache_size", cache_size))
        if not kinds or not callable(match):
            raise ConfigError(f"{name}: PolicyStore(learner, ..., match=function) needs a kind, and a function")
        self.match = match
        self.seed: int = check_count(name, "seed", seed, minimum=0)
        for kind in kinds:
            self.add(own := self._kinds.add(kind), like=own)
        explorations = [policy.exploration for policy in self.kinds.values()]
        self.exploration = next((one for one in explorations if one.level_name), explorations[0])

    @property
    def match(self) -> Match:
        """The function that names a policy for each agent. Assigning to it during a run raises `ConfigError`."""
        return self._match

    @match.setter
    def match(self, match: Match) -> None:
        if self.running:
            raise ConfigError(f"{self.name}: the workers already have their match; steer it through match_data instead")
        self._match = match

    def add(self, name: str, *, like: str | None = None, trainable: bool = True, script: Script | None = None) -> None:
        """Adds a policy that has fresh weights, or one that acts by a script.

        Args:
            name: The policy's name, without a slash.
            like: The name of its kind. It may be left out if the store has one kind, and must be left out for a script.
            trainable: Whether the policy is trained. A scripted policy never is.
            script: A function `script(obs, mask, action_space, rng)` that returns an action, such as `random_script`.

        Raises:
            ConfigError: The name is taken or was removed in this run, the kind is unknown, or a trainable policy is
                added while `LearnerActors` are running.
        """
        if script is not None and (like is not None or not callable(script)):
            raise ConfigError(f"{self.name}: script must be a function, and a scripted policy is like no kind")
        kind = None if script else self._kinds.choose(like)
        seed = derive_seed(self.seed, str(name), "weights")
        listing = Listing(kind=kind, number=0, trainable=trainable and script is None, seed=seed, script=script)
        self._check_new(name, self._entries if self.running else self._declared)
        if not self.running:
            self._declared[name] = listing
        elif listing.trainable and self._remote is not None:
            raise ConfigError(f"{name!r} would have no learner actor; add trainable policies before the run starts")
        else:
            self._enter(name, listing)

    def snapshot(self, policy: str, *, name: str | None = None) -> str:
        """Adds a frozen copy of a policy, with its current weights.

        Args:
            policy: The name of the policy to copy.
            name: The copy's name. By default `<policy>@<updates>`, with an apostrophe added if that name has been used.

        Returns:
            The copy's name.

        Raises:
            ConfigError: The store is not running, has no such policy, or has already used `name`.
        """
        self._require_running("snapshot")
        source, wanted = self._entry(policy), name
        name = name or f"{policy}@{source.updates}"
        while wanted is None and (name in self._entries or name in self._removed):
            name += "'"
        self._check_new(name, self._entries)
        self._enter(name, dataclasses.replace(self._listing(policy), trainable=False)).updates = source.updates
        return name

    def remove(self, name: str) -> None:
        """Removes the policy called `name`. Its running episodes are played out, and its experience is dropped.

        Rows of the policy that still reach a training stage count as `rows_dropped`.

        Raises:
            ConfigError: There is no such policy, or it is trainable and `LearnerActors` are running.
        """
        if not self.running:
            if self._declared.pop(name, None) is None:
                raise ConfigError(f"{self.name} has no policy {name!r}; {suggest(name, self._declared)}")
        elif self._entry(name).listing.trainable and self._remote is not None:
            raise ConfigError(f"{name!r} has a learner actor, so it cannot be removed during the run")
        else:
            self._drop(name)

    def reset(self, name: str) -> None:
        """Gives the policy called `name` new first weights, and a fresh optimizer and normalizers.

        Raises:
            ConfigError: The store is not running, or has no trainable policy of that name.
        """
        self._require_running("reset")
        entry = self._entry(name)
        if not entry.listing.trainable:
            raise ConfigError(f"{name!r} is not trainable, so it cannot be reset")
        self._cache.held.pop(name, None)
        self._enter(name, dataclasses.replace(entry.listing, seed=derive_seed(entry.listing.seed), weights_ref=None))

    @internal
    def add_learner(self, learner: Learner) -> None:
        """Gives the kind that is `learner.policy` its learner."""
        if learner.policy is not self.kinds.get(learner.policy.name):
            raise ConfigError(f"{self.name}: the learner's policy is none of its kinds ({', '.join(self.kinds)})")
        self._kinds.add(learner)

    @property
    def roster(self) -> Roster:
        """The store's policies: those of the current or last run, or before any run, those that it will begin with."""
        listings = {name: entry.listing for name, entry in self._entries.items()} or self._declared
        return Roster.of(listings, self._match_data)

    @property
    def policy(self) -> Self:  # type: ignore[override]  # In an attribute, it would hold itself as a resource.
        return self

    def weights(self, name: str) -> Weights:
        """Returns the current weights of the policy called `name`. This loads no learner, and works after the run.

        Raises:
            ConfigError: There is no such policy, or it is scripted.
        """
        if self._entry(name).listing.script is not None:
            raise ConfigError(f"{name!r} is scripted, and has no weights")
        return self._listing(name).weights(self.kinds)

    def kind_of(self, name: str) -> Policy | None:
        """Returns the `Policy` whose spaces and network the policy called `name` has, or None if it is scripted.

        Raises:
            ConfigError: There is no such policy.
        """
        return self.kinds.get(self._entry(name).listing.kind or "")

    def updates_of(self, name: str) -> int:
        """Returns how many updates have trained the policy called `name`. A snapshot has its source's count.

        Raises:
            ConfigError: There is no such policy.
        """
        return self._entry(name).updates

    def cached(self) -> list[str]:
        """Returns the names of the policies whose learners are in memory, least recently used first."""
        return list(self._cache.held)

    @contextlib.contextmanager
    def learner_for(self, policy: str, context: Context) -> Iterator[Learner | None]:
        entry = self._entries.get(policy)
        if entry is None or not entry.listing.trainable:
            yield None
            return
        learner = self._cache.take(policy, entry)
        for counter, amount in self._cache.counts.items():
            context.count(counter, amount)
        self._cache.counts.subtract(self._cache.counts.copy())
        yield learner
        self._advance(policy, learner.updates)
        entry.ahead = True

    def loss_for(self, policy: str, context: Context) -> tuple[LearnerHandle, Weights] | None:
        entry = self._entries.get(policy)
        if entry is None or not entry.listing.trainable or (kind := entry.listing.kind) not in self._kinds.learners:
            return None
        return self._kinds.learners[kind].shared_handle, self.weights(policy)

    def weights_for(self, policy: str) -> Weights:
        return self.weights(policy)

    def named_policies(self) -> dict[str, Policy]:
        roster = self.roster
        return {name: kind for name in (*roster.trainable, *roster.frozen) if (kind := self.kind_of(name)) is not None}

    def send_weights(self, workers: ActorGroup) -> None:
        self.publish(workers)
        workers.end_own_values(LISTING_PREFIX)  # Also of the policies that have not changed.

    def keep_target(self, *, every_updates: int, tau: float) -> None:
        """Gives each trainable policy a target network, which moves with that policy's own updates."""
        self._kinds.keep_target(every_updates=every_updates, tau=tau)
        for name in self.cached():
            self._cache.evict(name)
        self._target_every_updates = every_updates

    def check_batch_shape(self, length: int, columns: int) -> None:
        """Raises `ConfigError` if some kind's minibatches do not divide a batch of this shape."""
        for learner in self._kinds.learners.values():
            learner.check_batch_shape(length, columns)

    def count_target_moves(self, every_updates: int) -> int:
        return self.target_updates

    def update_settings(self) -> list[Learner]:
        return list(self._kinds.learners.values())

    def users_data(self) -> dict[str, object]:
        return {"match_data": self.match_data}

    def check(self) -> None:
        if not self._declared:
            raise ConfigError(f"{self.name} has no policies; add one")
        self._kinds.check()

    def handle(self) -> StoreHandle:
        return StoreHandle(
            name=self.name,
            kinds={name: policy.handle() for name, policy in self.kinds.items()},
            learners={name: learner.handle() for name, learner in self._kinds.learners.items()},
            match=self.match,
            cache_size=self.cache_size,
            exploration=self.exploration,
        )

    def check_init_from(self, saved: SavedPolicies) -> bool:
        # A subclass with a state of another form takes nothing.
        if type(self).get_state is not PolicyStore.get_state or not (policies := self._shared_with(saved)):
            return False
        with naming_misfit(self):
            self.check_state({"policies": policies})
        return True

    def _shared_with(self, saved: SavedPolicies) -> list[State]:
        names, policies = self.roster.names, saved.stores.get(self.name, ())
        return [{**own, "learner": None} for own in policies if own["name"] in names and own["weights"] is not None]

    def init_from_saved(self, saved: SavedPolicies) -> None:
        for own in self._shared_with(saved):
            name, weights = own["name"], Weights(0, own["weights"]["params"], own["weights"]["scales"])
            if (entry := self._entries[name]).policy is None:
                continue
            # A frozen policy acts with the scales in its weights, and has no statistics of its own.
            updates = own["updates"] if own["trainable"] and entry.listing.trainable else 0
            entry.policy.set_state(to_start_from(name, own["moments"], updates))
            self._list(name, weights)
            if entry.listing.trainable and entry.listing.kind in self._kinds.learners:
                fresh = self._kinds.new_learner(entry.listing, entry.policy, None).get_state()
                entry.saved = Filed({**fresh, "params": weights.params, "target": None, "scales": weights.scales})
            self._restart_remote(name)

    def _check_new(self, name: str, taken: Mapping[str, Entry | Listing]) -> None:
        if not isinstance(name, str) or not name or "/" in name:
            raise ConfigError(f"{self.name}: a policy's name must be some text without '/', not {name!r}")
        if name in taken:
            raise ConfigError(f"{self.name} already has a policy {name!r}")
        if self.running and name in self._removed:
            raise ConfigError(f"{name!r} was removed, and its experience may still be on its way; choose a new name")

    def _require_running(self, doing: str) -> None:
        if not self.running:
            raise ConfigError(f"{self.name} is not running; {doing} a policy from a stage, or in a with block")
