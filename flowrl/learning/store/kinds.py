"""The kinds of policy in a store: each a network on some spaces, and perhaps the way it is trained."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.context import Context
from flowrl.errors import ConfigError, suggest
from flowrl.learning.group.learner_group import LearnerGroup
from flowrl.learning.handle import LearnerHandle
from flowrl.learning.learner import Learner
from flowrl.learning.trainer import Trainer
from flowrl.policies.exploration import Exploration
from flowrl.policies.policy import Policy
from flowrl.policies.roster import LISTING_PREFIX, Listing, Match
from flowrl.policies.weights import Weights


class Kinds:
    """Patterns that are never trained themselves. A run does not see them as resources.

    Attributes:
        policies: Each kind's `Policy`, by its name.
        learners: The `Learner` of those that have one.
    """

    def __init__(self) -> None:
        self.policies: dict[str, Policy] = {}
        self.learners: dict[str, Learner] = {}
        self._compiled: dict[str, Learner] = {}

    def add(self, kind: Policy | Learner) -> str:
        if isinstance(kind, LearnerGroup):
            raise ConfigError(
                "a group of learners trains one policy, and this plan keeps its policies in a PolicyStore; "
                "use one learner (num_learners=1)"
            )
        policy = kind.policy if isinstance(kind, Learner) else kind
        if not isinstance(policy, Policy):
            raise ConfigError(f"a PolicyStore is made of Learners or Policies, not {type(kind).__name__}")
        if self.policies.setdefault(policy.name, policy) is not policy:
            raise ConfigError(f"two kinds of policy are named {policy.name!r}; give one Policy another name=")
        if isinstance(kind, Learner):
            self.learners[policy.name] = kind
        return policy.name

    def choose(self, like: str | None) -> str:
        """The named kind, or the only one."""
        if like is None and len(self.policies) > 1:
            raise ConfigError(f"the store has several kinds of policy; pass like= one of {', '.join(self.policies)}")
        if like is not None and like not in self.policies:
            raise ConfigError(f"the store has no kind of policy {like!r}; {suggest(like, self.policies)}")
        return like or next(iter(self.policies))

    def check(self) -> None:
        for pattern in (*self.policies.values(), *self.learners.values()):
            pattern.check()

    def start(self) -> None:
        for policy in self.policies.values():
            policy.start()
        self._compiled = {name: copy.copy(learner) for name, learner in self.learners.items()}
        for learner in self._compiled.values():
            learner.start()

    def keep_target(self, *, every_updates: int, tau: float) -> None:
        for learner in self._compiled.values():
            learner.keep_target(every_updates=every_updates, tau=tau)

    def new_policy(self, kind: str, name: str) -> Policy:
        """A policy with normalizers of its own, and the kind's network."""
        policy = self.policies[kind].handle()
        policy.name = name
        return policy

    def new_learner(self, listing: Listing, policy: Policy, saved: Shared | None) -> Learner:
        """A learner with the saved state, or else with the listing's first weights."""
        if (kind := listing.kind) not in self._compiled:
            raise ConfigError(f"{policy.name!r} cannot be trained, because the store has no Learner for {kind!r}")
        return self._compiled[kind].like(policy, listing.seed, None if saved is None else saved.get())


@dataclasses.dataclass(kw_only=True)
class StoreHandle(Trainer):
    """A store as workers and their stages see it."""

    name: str
    kinds: Mapping[str, Policy]
    learners: Mapping[str, LearnerHandle]
    match: Match
    cache_size: int
    exploration: Exploration

    def loss_for(self, policy: str, context: Context) -> tuple[LearnerHandle, Weights] | None:
        listing = context.published(LISTING_PREFIX + policy)
        if listing is None or not listing.trainable or listing.kind not in self.learners:
            return None
        return self.learners[listing.kind], listing.weights(self.kinds)

    def __repr__(self) -> str:
        return self.name
