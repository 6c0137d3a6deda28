"""A league: it follows the games of a store's policies, and freezes those that have got good enough."""

from __future__ import annotations

import itertools
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TypeVar

from flowrl.dataflow.context import Context
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.resource import Resource
from flowrl.errors import ConfigError, check_count, check_fraction, suggest
from flowrl.league.matchmaking import LEAGUE_EXPLOITER, MAIN, MAIN_EXPLOITER
from flowrl.league.table import WinTable
from flowrl.learning.store.policy_store import PolicyStore
from flowrl.ops.results import EPISODES
from flowrl.rollout.episodes import Episode
from flowrl.trees import State

T = TypeVar("T")

ROLES = (MAIN, MAIN_EXPLOITER, LEAGUE_EXPLOITER)
PUBLISH_EVERY_GAMES = 50


class League(Resource):
    """Keeps the roles, results and ratings of a store's policies, and snapshots those that have become good enough.

    The stage `UpdateLeague` enters each finished game, `print(league)` shows the table, and checkpoints hold it. The
    store's `match` function finds `roles` and `win_rates` in `roster.data`.

    A policy is snapshotted when it scores `snapshot_win_rate` over its last `snapshot_games` games against the policies
    that it has to beat. For a main exploiter these are the main agents, and for the other roles they are the frozen and
    scripted policies. An exploiter then starts afresh. Games that are under way at that moment count for the fresh
    exploiter, so keep `snapshot_games` well above the number of envs.

    Args:
        store: The store that holds the policies.
        roles: The role of each trainable policy, by name: `main`, `main_exploiter` or `league_exploiter`. A policy
            that is left out is `main`.
        snapshot_win_rate: The score, from 0 to 1, at which a policy is snapshotted. A draw counts as half a win.
        snapshot_games: How many games the score is taken over. A snapshot begins the count again.
        snapshot_every_updates: If given, a policy is also snapshotted after this many updates, whatever it scores.
        name: The name of this resource in the plan.

    Attributes:
        store: The store that holds the policies.
        table: An object with three dicts. `results[a][b]` is a's wins, draws and losses against b, `win_rates[a][b]`
            is a's mean score against b over about the last 100 games, and `ratings[a]` is a's Elo rating.

    Raises:
        ConfigError: A role is unknown or names no trainable policy, no policy is `main`, or a number is out of range.
    """

    def __init__(
        self,
        store: PolicyStore,
        *,
        roles: Mapping[str, str] | None = None,
        snapshot_win_rate: float = 0.7,
        snapshot_games: int = 500,
        snapshot_every_updates: int | None = None,
        name: str = "league",
    ) -> None:
        super().__init__(name)
        if not isinstance(store, PolicyStore):
            raise ConfigError(f"League takes a PolicyStore, not {type(store).__name__}")
        self.store = store
        self.roles = {**dict.fromkeys(store.roster.trainable, MAIN), **(roles or {})}
        for policy, role in self.roles.items():
            if role not in ROLES:
                raise ConfigError(f"{name}: {policy!r} cannot have the role {role!r}; {suggest(role, ROLES)}")
            if policy not in store.roster.trainable:
                raise ConfigError(
                    f"{name}: no trainable policy is {policy!r}; {suggest(policy, store.roster.trainable)}"
                )
        if MAIN not in self.roles.values():
            raise ConfigError(f"{name}: at least one policy must have the role 'main'")
        self.snapshot_win_rate = check_fraction(name, "snapshot_win_rate", snapshot_win_rate)
        self.snapshot_games = check_count(name, "snapshot_games", snapshot_games)
        if snapshot_every_updates is not None:
            check_count(name, "snapshot_every_updates", snapshot_every_updates)
        self.snapshot_every_updates = snapshot_every_updates
        self.table = WinTable()

    def start(self) -> None:
        self.table = WinTable()
        self._scores = {policy: deque[float](maxlen=self.snapshot_games) for policy in self.roles}
        self._snapshot_at = dict.fromkeys(self.roles, 0)
        self._unpublished = 0
        self._publish()

    def record(self, episode: Episode) -> None:
        """Enters one game. Of each two policies in the game, the one whose agents have the higher mean return has won.

        Args:
            episode: A finished episode, whose `seats` say who played.
        """
        returns: dict[str, list[float]] = {}
        for _, policy, total_reward in episode.seats:
            returns.setdefault(policy, []).append(total_reward)
        for first, second in itertools.combinations(returns, 2):
            gap = statistics.fmean(returns[first]) - statistics.fmean(returns[second])
            score = 0.5 if gap == 0 else float(gap > 0)
            self.table.record(first, second, score)
            for own, other, points in ((first, second, score), (second, first, 1 - score)):
                if own in self.roles and self.roles.get(other) == (MAIN if self.roles[own] == MAIN_EXPLOITER else None):
                    self._scores[own].append(points)
        self._unpublished += 1

    def win_rate(self, policy: str) -> float | None:
        """Returns the mean score of `policy`, a trainable policy's name, against the policies that it has to beat.

        Only its last `snapshot_games` such games since its last snapshot count. With none, the result is None.
        """
        return statistics.fmean(self._scores[policy]) if self._scores[policy] else None

    def advance(self) -> list[str]:
        """Makes the snapshots that are due, and returns their names."""
        made = [self.snapshot(policy) for policy in self.roles if self._is_due(policy)]
        if self._unpublished >= PUBLISH_EVERY_GAMES:
            self._publish()
        return made

    def snapshot(self, policy: str) -> str:
        """Adds a frozen copy of a policy to the store, with the policy's rating. An exploiter then starts afresh.

        Args:
            policy: The name of a trainable policy.

        Returns:
            The name of the copy.

        Raises:
            ConfigError: The store has no such policy, or is not running.
        """
        name = self.store.snapshot(policy)
        self.table.ratings[name] = self.table.rating(policy)
        if self.roles[policy] != MAIN:
            self.store.reset(policy)
            self.table.forget(policy)
        self._scores[policy].clear()
        self._snapshot_at[policy] = self.store.updates_of(policy)
        self._publish()
        return name

    def get_state(self) -> State:
        scores = {policy: list(own) for policy, own in self._scores.items()}
        return {"roles": self.roles, "table": self.table.get_state(), "scores": scores, "at": dict(self._snapshot_at)}

    def set_state(self, state: State) -> None:
        self.table.set_state(state["table"])
        for policy in self.roles.keys() & state["roles"].keys():
            self._scores[policy].extend(state["scores"][policy])
            self._snapshot_at[policy] = state["at"][policy]
        self._publish()

    def _is_due(self, policy: str) -> bool:
        every, scores = self.snapshot_every_updates, self._scores[policy]
        if every is not None and self.store.updates_of(policy) - self._snapshot_at[policy] >= every:
            return True
        return len(scores) == scores.maxlen and sum(scores) >= self.snapshot_win_rate * len(scores)

    def _publish(self) -> None:
        win_rates = {policy: self.table.win_rates.get(policy, {}) for policy in self.roles}
        self.store.match_data = {**self.store.match_data, "roles": self.roles, "win_rates": win_rates}
        self._unpublished = 0

    def __str__(self) -> str:
        return self.table.draw(list(self.roles))


class UpdateLeague(Operator[T, T]):
    """Enters the games that have ended in a league, makes the snapshots that are due, and yields each item unchanged.

    It runs on the driver, and takes items of any type. It logs each trainable policy's `rating` and `win_rate`, and
    counts `snapshots`. It has no state of its own, because checkpoints hold the league's.

    >>> from flowrl import ActorCritic, ParallelRollouts, Policy, RolloutWorkers, SyncGather, Take
    >>> from flowrl import match_league, random_script
    >>> store = PolicyStore(Policy("CartPole-v1", ActorCritic, name="main"), match=match_league)
    >>> store.add("dice", script=random_script)
    >>> league, workers = League(store), RolloutWorkers("flowrl/TwoCartPoles-v1", store, envs_per_worker=4)
    >>> _ = list(ParallelRollouts(workers, fragment_length=64) | SyncGather() | UpdateLeague(league) | Take(4))
    >>> sorted(league.table.ratings)
    ['dice', 'main']

    Args:
        league: The league to update.

    Raises:
        ConfigError: `league` is not a `League`.
    """

    driver_only = True
    reads_only = True

    def __init__(self, league: League) -> None:
        if not isinstance(league, League):
            raise ConfigError(f"UpdateLeague takes a League, not {type(league).__name__}")
        self.league = league

    def setup(self, context: Context) -> None:
        self._episodes = context.subscribe(EPISODES)

    def process(self, item: T) -> Iterator[T]:
        league = self.league
        while self._episodes:
            league.record(self._episodes.popleft())
        self.context.count("snapshots", len(league.advance()))
        for policy in league.roles:
            self.context.log(f"{policy}/rating", league.table.rating(policy))
            if (win_rate := league.win_rate(policy)) is not None:
                self.context.log(f"{policy}/win_rate", win_rate)
        yield item
