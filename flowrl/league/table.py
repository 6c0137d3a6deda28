"""Who has beaten whom, and the ratings that follow from it."""

from __future__ import annotations

from collections.abc import Sequence

from flowrl.trees import State

FIRST_RATING = 1000.0
RATING_STEP = 8.0
RECENT_GAMES = 100
"""A win rate is a running mean over about this many games, since trainable policies change."""


class WinTable:
    """Results between pairs of policies, and their Elo ratings. It loads no JAX.

    Attributes:
        results: `results[a][b]` is a's wins, draws and losses against b.
        win_rates: `win_rates[a][b]` is a's recent score against b, with a draw as half a win.
    """

    def __init__(self) -> None:
        self.results: dict[str, dict[str, list[int]]] = {}
        self.win_rates: dict[str, dict[str, float]] = {}
        self.ratings: dict[str, float] = {}

    def record(self, first: str, second: str, score: float) -> None:
        """Takes a game in which `first` scored 1, 0.5 or 0."""
        for own, other, points in ((first, second, score), (second, first, 1 - score)):
            counts = self.results.setdefault(own, {}).setdefault(other, [0, 0, 0])
            counts[round(2 - 2 * points)] += 1
            rate = self.win_rates.setdefault(own, {}).get(other, 0.5)
            self.win_rates[own][other] = rate + (points - rate) / min(sum(counts) + 1, RECENT_GAMES)
        gap = self.rating(second) - self.rating(first)
        change = RATING_STEP * (score - 1 / (1 + 10 ** (gap / 400)))
        self.ratings[first], self.ratings[second] = self.rating(first) + change, self.rating(second) - change

    def rating(self, name: str) -> float:
        return self.ratings.get(name, FIRST_RATING)

    def forget(self, name: str) -> None:
        """Drops a policy's results and rating, as when it starts afresh."""
        self.ratings.pop(name, None)
        for table in (self.results, self.win_rates):
            for other in table.pop(name, {}):
                del table[other][name]

    def get_state(self) -> State:
        return {
            "results": {own: {other: list(row[other]) for other in row} for own, row in self.results.items()},
            "win_rates": {own: dict(row) for own, row in self.win_rates.items()},
            "ratings": dict(self.ratings),
        }

    def set_state(self, state: State) -> None:
        self.results, self.win_rates, self.ratings = state["results"], state["win_rates"], state["ratings"]

    def draw(self, columns: Sequence[str]) -> str:
        """Every policy by rating, with the recent win rate of each of `columns` against it, and their games."""
        rows = [["policy", "rating", *[f"{name} beats it" for name in columns]]]
        for name in sorted({*self.ratings, *columns}, key=lambda name: (-self.rating(name), name)):
            rows.append([name, f"{self.rating(name):.0f}", *[self._cell(column, name) for column in columns]])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
        )

    def _cell(self, own: str, other: str) -> str:
        counts = self.results.get(own, {}).get(other)
        return "" if counts is None else f"{self.win_rates[own][other]:.0%} of {sum(counts):,}"
