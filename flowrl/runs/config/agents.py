"""Makes the store for an env with many agents, as the built-in plans' settings describe it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from flowrl.batch import DEFAULT_POLICY
from flowrl.envs.factory import Spaces
from flowrl.envs.interfaces import Agent
from flowrl.errors import ConfigError
from flowrl.learning.store.policy_store import PolicyStore
from flowrl.policies.policy import Policy
from flowrl.policies.roster import Match, Roster, match_by_name


def group_agents(agents: Mapping[Agent, Spaces]) -> dict[str, list[Agent]]:
    """The agents of equal spaces, under a name: `policy` if that is all, else `red` for `red_0` and `red_1`."""
    groups: list[list[Agent]] = []
    for agent, spaces in agents.items():
        group = next((group for group in groups if agents[group[0]] == spaces), None)
        groups.append([agent]) if group is None else group.append(agent)
    if len(groups) == 1:
        return {DEFAULT_POLICY: groups[0]}
    stems = [{_name(agent).rpartition("_")[0] for agent in group} for group in groups]
    named = [len(own) == 1 and own != {""} and sum(own <= other for other in stems) == 1 for own in stems]
    return {min(own) if ok else _name(group[0]): group for group, own, ok in zip(groups, stems, named, strict=True)}


def make_store(
    agents: Mapping[Agent, Spaces],
    make_policy: Callable[..., Policy],
    *,
    shared: bool,
    cache_size: int,
    seed: int,
) -> PolicyStore:
    """One kind for each group of agents, and one policy for each group or for each agent."""
    groups = group_agents(agents)
    assignment = {agent: kind if shared else _name(agent) for kind, group in groups.items() for agent in group}
    kinds = [make_policy(agents[group[0]], name=kind) for kind, group in groups.items()]
    store = PolicyStore(*kinds, match=FixedSeats(assignment), cache_size=cache_size, seed=seed)
    for kind, group in () if shared else groups.items():
        store.remove(kind)
        for agent in group:
            store.add(_name(agent), like=kind)
    return store


@dataclasses.dataclass(frozen=True)
class FixedSeats:
    """A match that always gives an agent the same policy.

    A match is a function that assigns a policy to each agent for one episode. An agent that is not in `seating` goes by
    its name: `red_1` gets the policy `red_1`, or else `red`, or else the only trainable policy.

    Attributes:
        seating: The name of each agent's policy.
    """

    seating: Mapping[Agent, str]

    def __call__(self, agents: Sequence[Agent], rng: np.random.Generator, roster: Roster) -> dict[Agent, str]:
        return {agent: self.seating.get(agent) or match_by_name([agent], rng, roster)[agent] for agent in agents}


def fixed_seats(match: Match, agents: Iterable[Agent], roster: Roster) -> dict[Agent, str]:
    """Each agent's policy, as far as that is the same in all episodes. A match of the user's own is never called."""
    if match is not match_by_name and not isinstance(match, FixedSeats):
        return {agent: str(agent) for agent in agents}
    policies, rng = dict[Agent, str](), np.random.default_rng(0)
    for agent in agents:
        with contextlib.suppress(ConfigError):  # It may be an agent that never appears.
            policies |= match([agent], rng, roster)
    return policies


def _name(agent: Agent) -> str:
    return str(agent).replace("/", "_")
