"""The step at which a `Concurrently`'s branches meet, and the schedules that say which may submit a request next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from flowrl.dataflow.plan.step import Branching, Site, Stages, Step
from flowrl.dataflow.resource import Resource, held_resources
from flowrl.errors import WiringError, check_count, suggest
from flowrl.trees import State
from flowrl.visibility import internal


class Scheduled(Protocol):
    """A running source, as a schedule sees it."""

    source: Step
    synchronous: bool
    in_flight: int
    ended: bool

    def can_produce(self) -> bool:
        """False while no shard may be asked, as with a cold replay buffer, and after the end."""


class Schedule:
    """Lets every branch go as fast as it can. Subclasses hold some back.

    A schedule gates the submitting of requests, never their delivery. Each run works on a copy of it.
    """

    @internal
    def uses(self) -> tuple[Resource, ...]:
        """The resources that this schedule declares: those in its attributes."""
        return held_resources(self)

    @internal
    def check(self, branches: Mapping[str, Stages]) -> None:
        """Raises `WiringError` if the schedule does not fit the branches."""

    @internal
    def setup(self, branches: Mapping[str, Stages], sources: Mapping[str, Sequence[Scheduled]]) -> None:
        """Takes each branch's description and its running sources, before the first request."""

    @internal
    def is_open(self, branch: str) -> bool:
        """Whether the branch may submit anything now."""
        return True

    @internal
    def allows(self, source: Scheduled, shard: int) -> bool:
        """Whether a source of an open branch may ask this shard."""
        return True

    @internal
    def submitted(self, branch: str, source: Scheduled, shards: Sequence[int]) -> None:
        """Notes one request, or one round of a `SyncGather`."""

    @internal
    def explain(self, branch: str) -> str:
        """What a branch that is held back waits for."""
        return f"its turn under {self!r}"

    @internal
    def get_state(self) -> State:
        """Returns what must survive a restart."""
        return None

    @internal
    def set_state(self, state: State) -> None:
        """Takes back what `get_state()` returned."""

    def __repr__(self) -> str:
        return "as ready" if type(self) is Schedule else type(self).__name__


class RoundRobin(Schedule):
    """Lets the branches of a `Concurrently` take turns, each with a fixed number of requests.

    A branch that has ended, or that cannot produce anything yet, loses its turn. One round of a `SyncGather` counts as
    one request. A checkpoint saves whose turn it is. To tie training from replay to collecting, use `ReplayRatio`
    instead.

    >>> from flowrl import Concurrently
    >>> "".join(Concurrently(a="aaa", b="bbbb", schedule=RoundRobin(b=2)))
    'abbabba'

    Args:
        **weights: The number of requests in each turn, by branch name. A branch that is not named makes one.

    Raises:
        ConfigError: A weight is not a whole number of at least 1.
    """

    def __init__(self, **weights: int) -> None:
        self.weights = {name: check_count("RoundRobin", name, weight) for name, weight in weights.items()}

    def check(self, branches: Mapping[str, Stages]) -> None:
        for name in self.weights:
            if name not in branches:
                raise WiringError(f"RoundRobin: there is no branch {name!r}; {suggest(name, branches)}")

    def setup(self, branches: Mapping[str, Stages], sources: Mapping[str, Sequence[Scheduled]]) -> None:
        self._sources = sources
        self._order = list(branches)
        self._turn = self._order[0]
        self._used = 0

    def is_open(self, branch: str) -> bool:
        for _ in self._order:
            if any(source.can_produce() for source in self._sources[self._turn]):
                break
            self._pass_turn()
        return branch == self._turn

    def submitted(self, branch: str, source: Scheduled, shards: Sequence[int]) -> None:
        self._used += 1
        if self._used >= self.weights.get(branch, 1):
            self._pass_turn()

    def _pass_turn(self) -> None:
        self._turn = self._order[(self._order.index(self._turn) + 1) % len(self._order)]
        self._used = 0

    def get_state(self) -> dict[str, State]:
        return {"turn": self._turn, "used": self._used}

    def set_state(self, state: dict[str, State]) -> None:
        if state["turn"] in self._order:
            self._turn, self._used = state["turn"], state["used"]

    def __repr__(self) -> str:
        return f"RoundRobin({', '.join(f'{name}={weight}' for name, weight in self.weights.items())})"


class Merge(Branching):
    """A source whose items are those of its branches."""

    _name = "Concurrently"
    _merges = True

    def __init__(self, branches: Mapping[str, Stages], schedule: Schedule) -> None:
        self._branches = branches
        self.schedule = schedule

    def uses(self) -> tuple[Resource, ...]:
        return self.schedule.uses()

    def check(self, site: Site) -> None:
        self.schedule.check(self._branches)

    def __repr__(self) -> str:
        return f"Concurrently({self.schedule!r})"
