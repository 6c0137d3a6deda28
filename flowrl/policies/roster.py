"""What workers know of a store of policies: who there is, where their weights are, and who plays whom."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeAlias

import gymnasium as gym
import numpy as np

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.resource import Resource
from flowrl.envs.interfaces import Agent
from flowrl.envs.spaces import Space
from flowrl.errors import ConfigError
from flowrl.policies.exploration import Exploration
from flowrl.policies.policy import Policy
from flowrl.policies.weights import Weights
from flowrl.trees import Array, Tree
from flowrl.visibility import internal, internal_attributes

LISTING_PREFIX = "policy/"
MATCH_DATA_KEY = "match_data"

MatchData: TypeAlias = Mapping[str, Any]
"""What a user gives a store for its `Match` to read, in any form."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roster:
    """The names of the policies that a `Match` can choose from, each group in the order in which they were added.

    Attributes:
        trainable: The policies that are being trained.
        frozen: The policies whose weights stay as they are, such as a league's snapshots.
        scripted: The policies that a `Script` plays.
        data: The store's `match_data`.
    """

    trainable: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    scripted: tuple[str, ...] = ()
    data: MatchData = dataclasses.field(default_factory=dict)

    @classmethod
    @internal
    def of(cls, listings: Mapping[str, Listing], data: MatchData) -> Roster:
        # Sorted, since a replacement worker hears of them in the order of their last change.
        listed = sorted(listings.items(), key=lambda item: item[1].number)
        return cls(
            trainable=tuple(name for name, listing in listed if listing.trainable),
            frozen=tuple(name for name, listing in listed if not listing.trainable and listing.script is None),
            scripted=tuple(name for name, listing in listed if listing.script is not None),
            data=data,
        )

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The names of all the policies."""
        return frozenset((*self.trainable, *self.frozen, *self.scripted))


Match: TypeAlias = Callable[[Sequence[Agent], np.random.Generator, Roster], Mapping[Agent, str]]
"""A function `match(agents, rng, roster)` that returns a dict from each agent to the name of its policy.

It runs on a worker, when the agents appear. `rng` is a NumPy generator, and the `Roster` lists the policies.
"""

Script: TypeAlias = Callable[[Tree, Array | None, Space, np.random.Generator], Tree]
"""A function `script(obs, mask, action_space, rng)` that returns one agent's action, as the env takes it.

`mask` is a flat boolean array of the allowed actions, or None. `rng` is a NumPy generator.
"""


def match_by_name(agents: Sequence[Agent], rng: np.random.Generator, roster: Roster) -> dict[Agent, str]:
    """Gives `red_1` the policy `red_1`, or else `red`, or else the only trainable one."""
    matched = {}
    for agent in agents:
        only = roster.trainable if len(roster.trainable) == 1 else ()
        found = [name for name in (str(agent), str(agent).rpartition("_")[0], *only) if name in roster.names]
        if not found:
            raise ConfigError(f"no policy is named after the agent {agent!r}; give the store a match function")
        matched[agent] = found[0]
    return matched


def random_script(obs: Tree, mask: Array | None, action_space: Space, rng: np.random.Generator) -> Tree:
    """A `Script` that plays at random.

    Args:
        obs: The agent's observation, which is not read.
        mask: A flat boolean array of the allowed actions, or None if all are allowed.
        action_space: The agent's action space.
        rng: The source of random numbers.

    Returns:
        For a Discrete, any allowed action with equal chances, and for another space, one of its samples.

    Raises:
        ConfigError: There is a mask, but the actions are not Discrete.
    """
    if isinstance(action_space, gym.spaces.Discrete):
        allowed = np.arange(action_space.n) if mask is None else np.flatnonzero(mask)
        return action_space.dtype.type(action_space.start + allowed[rng.integers(len(allowed))])
    if mask is not None:
        raise ConfigError(f"random_script takes masks only for Discrete actions, not for {action_space}")
    action_space.seed(int(rng.integers(2**32)))
    return action_space.sample()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Listing(Shared):
    """One version of one policy. It is small: the weights stay behind `weights_ref` until someone plays it.

    Attributes:
        kind: The name of the `Policy` that gives its spaces and network. None if it is scripted.
        number: Its place in the order of adding.
        weights_ref: Its stashed `Weights`, or None while they are still those that `seed` gives.
    """

    kind: str | None
    number: int
    trainable: bool = False
    seed: int = 0
    weights_ref: Shared | None = None
    script: Script | None = None

    def weights(self, kinds: Mapping[str, Policy]) -> Weights:
        if self.weights_ref is not None:
            weights: Weights = self.weights_ref.get()
            return weights
        assert self.kind is not None
        return Weights(0, kinds[self.kind].model.initial_params(self.seed), kinds[self.kind].scales())

    def get(self) -> Self:
        return self  # It travels as it is, so that Ray can follow the reference in its weights_ref.

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


class PolicySet(Protocol):
    """A store as its workers see it."""

    name: str
    kinds: Mapping[str, Policy]
    match: Match
    cache_size: int
    exploration: Exploration


@internal_attributes("exploration")
class Policies(Resource):
    """What rollout workers need of a `PolicyStore`."""

    match: Match
    exploration: Exploration

    @property
    def roster(self) -> Roster:
        """Its policies, by name."""
        raise NotImplementedError

    @property
    @internal
    def kinds(self) -> Mapping[str, Policy]:
        """Each kind's `Policy`. In an attribute, a run would take them for resources of their own."""
        raise NotImplementedError

    @internal
    def publish(self, workers: ActorGroup) -> None:
        """Lets these workers' next requests carry the listings that changed since the last call."""
        raise NotImplementedError

    @internal
    def forget(self, workers: ActorGroup) -> None:
        """Takes note that these workers have started anew, and know of no policy."""
        raise NotImplementedError
