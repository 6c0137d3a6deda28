"""The sources that have one shard on each of a group's actors."""

from __future__ import annotations

from collections.abc import Iterator

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.context import ActorObject, Item
from flowrl.dataflow.plan.bases import BaseParallelSource, T
from flowrl.dataflow.stream import Parallel


class ParallelSource(BaseParallelSource[T], Parallel[T]):
    """The base class of sources that run on every actor of a group.

    A subclass defines `produce`. Each actor gets its own copy of the source, with a context, as it would of an
    operator. The stages after the source also run on the actors, up to the gather.

    >>> from flowrl import Actors, SyncGather
    >>> class Twice(ParallelSource):
    ...     def produce(self, actor):
    ...         self.finished = True
    ...         yield from (actor, actor)
    >>> list(Twice(Actors(str, count=2, executor="inline")) | SyncGather())
    ['0', '0', '1', '1']

    The constructor takes the group as `actors`, and raises `ConfigError` if that is not a group of actors.
    """


class ParallelCalls(ParallelSource[Item]):
    """Calls one method of your own actors for each request, and yields what the method returns.

    >>> from flowrl import Actors, SyncGather, Take
    >>> class Dice:
    ...     def __init__(self, index):
    ...         self.face = index + 1
    ...     def roll(self):
    ...         return self.face
    >>> dice = Actors(Dice, count=2, executor="inline")
    >>> list(ParallelCalls(dice, "roll") | SyncGather() | Take(4))
    [1, 2, 1, 2]

    Args:
        actors: A group of actors, usually `Actors`.
        method: The name of a method of the actors' objects. It is called without arguments.

    Raises:
        ConfigError: `actors` is not a group of actors.
    """

    advice = "add actors, or make their method cheaper"

    def __init__(self, actors: ActorGroup, method: str) -> None:
        super().__init__(actors)
        self.method = method

    def produce(self, actor: ActorObject) -> Iterator[Item]:
        yield getattr(actor, self.method)()
