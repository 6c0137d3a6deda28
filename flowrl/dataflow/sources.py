"""The sources that have one shard on each of a group's actors."""

from __future__ import annotations

from collections.abc import Iterator

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.context import ActorObject, Item
from flowrl.dataflow.plan.bases import BaseParallelSource, T
from flowrl.dataflow.stream import Parallel


class ParallelSource(BaseParallelSource[T], Parallel[T]):
    """A source with one shard on each actor of a group. Stages run there too, up to a gather.

    Subclasses write `produce`. Like an operator, the source is copied to each shard and gets a context.
    """


class ParallelCalls(ParallelSource[Item]):
    """Calls a method of your own actors again and again, and yields what it returns.

    >>> from flowrl import Actors, SyncGather, Take
    >>> class Dice:
    ...     def __init__(self, index):
    ...         self.face = index + 1
    ...     def roll(self):
    ...         return self.face
    >>> dice = Actors(Dice, count=2, executor="inline")
    >>> list(ParallelCalls(dice, "roll") | SyncGather() | Take(4))
    [1, 2, 1, 2]
    """

    advice = "add actors, or make their method cheaper"

    def __init__(self, actors: ActorGroup, method: str) -> None:
        super().__init__(actors)
        self.method = method

    def produce(self, actor: ActorObject) -> Iterator[Item]:
        yield getattr(actor, self.method)()
