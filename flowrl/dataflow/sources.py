"""Where items come from: an iterable on the driver, or one shard on each of a group's actors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.context import Context
from flowrl.dataflow.plan.step import Step, name_steps
from flowrl.errors import ConfigError

if TYPE_CHECKING:
    from flowrl.dataflow.operator import Operator
    from flowrl.dataflow.plan.aggregate import Aggregate
    from flowrl.dataflow.plan.gathers import Gather
    from flowrl.dataflow.stream import ParallelStream, Stream

T = TypeVar("T")
Out = TypeVar("Out")


class Source(Step):
    """An iterable, read on the driver."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.open: Callable[[], Iterator[Any]] = lambda: iter(items)


class ParallelSource(Step, Generic[T]):
    """A source with one shard on each actor of a group. Stages run there too, up to a gather.

    Subclasses write `produce`. Like an operator, the source is copied to each shard and gets a context.
    """

    context: Context

    finished: bool = False
    """Set this in `produce` to end the shard."""

    def __init__(self, actors: ActorGroup) -> None:
        if not isinstance(actors, ActorGroup):
            raise ConfigError(f"{type(self).__name__} takes a group of actors, not {type(actors).__name__}")
        self.actors = actors

    def setup(self, context: Context) -> None:
        """Called once on each shard, before its first request."""

    def produce(self, actor: Any) -> Iterable[T]:
        """Runs on the actor, once for each request, and yields that request's items."""
        raise NotImplementedError(f"{type(self).__name__} needs a produce(self, actor) method that yields")

    def not_ready(self, shard: int) -> str | None:
        """Runs on the driver. Says why a shard must not be asked yet, or returns None if it may be."""
        return None

    @overload
    def __or__(self, other: Gather) -> Stream[T]: ...
    @overload
    def __or__(self, other: Operator[T, Out]) -> ParallelStream[Out]: ...
    @overload
    def __or__(self, other: Aggregate) -> ParallelStream[T]: ...
    def __or__(self, other: Any) -> Any:
        return self._as_stream() | other

    def __iter__(self) -> Iterator[T]:
        return iter(self._as_stream())

    def _as_stream(self) -> ParallelStream[T]:
        """The parallel stream that has this source and no other stage."""
        from flowrl.dataflow.stream import ParallelStream  # Streams are made of sources.

        return ParallelStream(name_steps([self]))


class ParallelCalls(ParallelSource[Any]):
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

    def produce(self, actor: Any) -> Iterator[Any]:
        yield getattr(actor, self.method)()
