"""An inline executor whose replies follow a script or a seed, and whose actors can be lost."""

from __future__ import annotations

import random
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.inline import InlineActor, InlineExecutor
from flowrl.errors import ConfigError, suggest

KILL = "kill "
MAX_HANG = 20
"""A hung actor's timeout comes after at most this many of the others' replies."""


class Arrivals(InlineExecutor):
    """Decides who replies next, and who is lost. It has its own generator, so the stages' seeds stay put.

    Attributes:
        history: What has happened, in order.
    """

    def __init__(self, groups: Sequence[ActorGroup], *, seed: int, order: Iterable[int | str], fault_rate: float):
        self.history: list[str] = []
        self._groups = groups
        self._rng = random.Random(seed)
        self._script = deque(self._checked(entry) for entry in order)
        self._fault_rate = fault_rate
        self._hung: dict[InlineActor, int] = {}
        self._faults: Counter[str] = Counter()

    def choose(self, waiting: Sequence[InlineActor], rng: random.Random, *, idle: bool) -> int | None:
        for index, actor in enumerate(waiting):
            if not actor.has_work:
                return index  # A death or a direct call has already ended this request.
        return self._follow_script(waiting, idle) if self._script else self._draw(waiting, idle)

    def _follow_script(self, waiting: Sequence[InlineActor], idle: bool) -> int | None:
        entry, labels = self._script[0], [actor.spec.label for actor in waiting]
        if entry.startswith(KILL) and idle:  # Only once the earlier replies are through, so that it is exact.
            self.history.append(self._script.popleft())
            next(actor for actor in self._actors() if KILL + actor.spec.label == entry).kill()
            return self.choose(waiting, self._rng, idle=True)
        if entry in labels:
            self.history.append(self._script.popleft())
            return labels.index(entry)
        if not idle:
            return None
        raise ConfigError(
            f"order[{len(self.history)}] is {entry}, but it has no open request then; only "
            f"{', '.join(sorted(set(labels)))} could reply. A gather or a schedule is holding it back, or it has ended"
        )

    def _draw(self, waiting: Sequence[InlineActor], idle: bool) -> int | None:
        if not idle and self._rng.random() < 0.5:
            return None
        if self._fault_rate and self._rng.random() < self._fault_rate:
            self._inject_fault()
        awake = [index for index, actor in enumerate(waiting) if actor not in self._hung]
        if not awake and not idle:
            return None
        for actor in list(self._hung):
            self._hung[actor] -= 1
            if self._hung[actor] <= 0 or not awake:
                del self._hung[actor]
                self.history.append(f"{actor.spec.label} times out")
                actor.kill()
        index = self._rng.choice(awake) if awake else 0
        if waiting[index].has_work:
            self.history.append(waiting[index].spec.label)
        return index

    def _inject_fault(self) -> None:
        # A run rightly gives up past `max_restarts`, and on replacements that are lost before they have answered.
        groups = [g for g in self._groups if g.executor is self and self._faults[g.name] < g.max_restarts]
        proven = [member.ref for group in groups for member in group.members if not member.fruitless]
        victims = [actor for actor in self._actors() if actor in proven and actor.alive and actor not in self._hung]
        if not victims:
            return
        victim, fault = self._rng.choice(victims), self._rng.choice(["dies", "dies before replying", "hangs"])
        self.history.append(f"{victim.spec.label} {fault}")
        self._faults[victim.spec.group] += 1
        if fault == "hangs":
            self._hung[victim] = self._rng.randint(2, MAX_HANG)
            return
        if fault == "dies before replying":
            victim.run_next(lose_reply=True)
        victim.kill()

    def _actors(self) -> list[InlineActor]:
        return [m.ref for group in self._groups for m in group.members if isinstance(m.ref, InlineActor)]

    def _checked(self, entry: int | str) -> str:
        labels = [f"{group.name}[{index}]" for group in self._groups for index in range(group.count)]
        if not isinstance(entry, str):
            if len(self._groups) != 1:
                raise ConfigError(f"order: a number needs a plan with one group of actors; name one of {labels}")
            entry = f"{self._groups[0].name}[{entry}]"
        if (label := entry.removeprefix(KILL)) not in labels:
            raise ConfigError(f"order: the plan has no actor {label!r}; {suggest(label, labels)}")
        return entry
