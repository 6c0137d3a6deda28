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
    """Prioritized fictitious self-play: draws in proportion to (1 - the player's win rate against it) squared.

    Args:
        player: The policy that needs an opponent.
        candidates: The policies to draw from.
        rng: As the match got it.
        roster: As the match got it. A `League` keeps the win rates in its `data`; an unknown one counts as a half.
    """
    rates = roster.data.get("win_rates", {}).get(player, {})
    weights = np.maximum((1 - np.array([rates.get(name, 0.5) for name in candidates])) ** 2, LEAST_WEIGHT).cumsum()
    return candidates[int(np.searchsorted(weights, rng.random() * weights[-1], side="right"))]


def match_league(agents: Sequence[Agent], rng: np.random.Generator, roster: Roster) -> dict[Agent, str]:
    """Seats a trainable policy at random, against an opponent that suits its role in all the other seats.

    A main agent plays a main agent in 35% of its games, and else the frozen and scripted policies, by priority.
    A league exploiter plays only those, and a main exploiter only the main agents.
    """
    roles = roster.data.get("roles", {})
    player = roster.trainable[rng.integers(len(roster.trainable))]
    role, past = roles.get(player, MAIN), (*roster.frozen, *roster.scripted)
    if not past or role == MAIN_EXPLOITER or (role == MAIN and rng.random() < SELF_PLAY_SHARE):
        mains = [name for name in roster.trainable if roles.get(name, MAIN) == MAIN]
        return seat_against(agents, rng, player, mains[rng.integers(len(mains))])
    return seat_against(agents, rng, player, prioritized_opponent(player, past, rng, roster))


def seat_against(agents: Sequence[Agent], rng: np.random.Generator, player: str, opponent: str) -> dict[Agent, str]:
    """Gives `player` one seat, drawn at random, and `opponent` the others."""
    seat = agents[int(rng.integers(len(agents)))]
    return {agent: player if agent == seat else opponent for agent in agents}
