"""Who plays whom in a league, after AlphaStar (Vinyals et al., 2019). These functions run on the workers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flowrl.envs.interfaces import Agent
from flowrl.policies.roster import Roster

MAIN, MAIN_EXPLOITER, LEAGUE_EXPLOITER = "main", "main_exploiter", "league_exploiter"
SELF_PLAY_SHARE = 0.35
LEAST_WEIGHT = 0.01
"""Keeps an opponent that is always beaten from being forgotten."""


def prioritized_opponent(player: str, candidates: Sequence[str], rng: np.random.Generator, roster: Roster) -> str:
    """Draws an opponent by prioritized fictitious self-play, which favours those that the player rarely beats.

    A candidate's weight is (1 - the player's win rate against it) squared, and at least 0.01.

    Args:
        player: The name of the policy that needs an opponent.
        candidates: The names of the policies to draw from. There must be at least one.
        rng: The generator that the match function received.
        roster: The roster that the match function received. A `League` keeps the win rates in its `data`, and an
            unknown win rate counts as a half.

    Returns:
        The name of one candidate.
    """
    rates = roster.data.get("win_rates", {}).get(player, {})
    weights = np.maximum((1 - np.array([rates.get(name, 0.5) for name in candidates])) ** 2, LEAST_WEIGHT).cumsum()
    return candidates[int(np.searchsorted(weights, rng.random() * weights[-1], side="right"))]


def match_league(agents: Sequence[Agent], rng: np.random.Generator, roster: Roster) -> dict[Agent, str]:
    """The match function of a league: seats a random trainable policy against an opponent that suits its role.

    A main agent plays a main agent in 35% of its games, and otherwise a frozen or scripted policy, drawn by
    `prioritized_opponent`. A league exploiter plays only frozen and scripted policies, and a main exploiter only main
    agents. While there is no frozen or scripted policy, every role plays the main agents.

    Args:
        agents: The agents that need a policy.
        rng: The generator to draw with.
        roster: The store's policies. A `League` keeps their roles in its `data`; without one, all count as `main`.

    Returns:
        A policy's name for each agent: the trainable policy in one seat, and its opponent in all the others.
    """
    roles = roster.data.get("roles", {})
    player = roster.trainable[rng.integers(len(roster.trainable))]
    role, past = roles.get(player, MAIN), (*roster.frozen, *roster.scripted)
    if not past or role == MAIN_EXPLOITER or (role == MAIN and rng.random() < SELF_PLAY_SHARE):
        mains = [name for name in roster.trainable if roles.get(name, MAIN) == MAIN]
        return seat_against(agents, rng, player, mains[rng.integers(len(mains))])
    return seat_against(agents, rng, player, prioritized_opponent(player, past, rng, roster))


def seat_against(agents: Sequence[Agent], rng: np.random.Generator, player: str, opponent: str) -> dict[Agent, str]:
    """Gives one policy a seat that is drawn at random, and another policy all the other seats.

    Args:
        agents: The agents that need a policy.
        rng: The generator to draw with.
        player: The name of the policy that gets one seat.
        opponent: The name of the policy that gets the others.

    Returns:
        A policy's name for each agent, as a match function returns it.
    """
    seat = agents[int(rng.integers(len(agents)))]
    return {agent: player if agent == seat else opponent for agent in agents}
