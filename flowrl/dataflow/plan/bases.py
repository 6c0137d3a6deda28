"""Sources and operators as the runner sees them. The public classes add `|`, calling and iterating to these."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.context import ActorObject, Context, Item
from flowrl.dataflow.plan.step import Step
from flowrl.errors import ConfigError
from flowrl.trees import State

T = TypeVar("T")
In = TypeVar("In")
Out = TypeVar("Out")


class BaseOperator(Step, Generic[In, Out]):
    """A stage that takes one item at a time and yields any number of items for it."""

    context: Context
    """Set just before `setup()`."""

    finished: bool = False
    """Set this to take no more items. The operator is flushed, and its upstream stops."""

    driver_only: bool = False
    """Whether it is a mistake to put it before a gather, where it would run on each actor."""

    def setup(self, context: Context) -> None:
        """Called once on each copy, where it will run, before its first item."""

    def process(self, item: In) -> Iterable[Out]:
        """Yields finitely many items for one item. It never waits for input and never changes `item`."""
        raise NotImplementedError(f"{type(self).__name__} needs a process(self, item) method that yields")

    def flush(self) -> Iterable[Out]:
        """Yields what is left when the input has ended."""
        return ()

    def get_state(self) -> State:
        """Returns what must survive a restart: numbers, text, arrays and batches, in dicts and lists."""
        return None

    def set_state(self, state: State) -> None:
        """Takes back what `get_state()` returned, after `setup()`."""

    def held(self) -> int:
        """How many items it is holding back. The profile shows this as its queue depth."""
        return 0


class Source(Step):
    """An iterable, read on the driver."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.open: Callable[[], Iterator[Item]] = lambda: iter(items)


class BaseParallelSource(Step, Generic[T]):
    """A source with one shard on each actor of a group."""

    context: Context

    finished: bool = False
    """Set this in `produce` to end the shard."""

    def __init__(self, actors: ActorGroup) -> None:
        if not isinstance(actors, ActorGroup):
            raise ConfigError(f"{type(self).__name__} takes a group of actors, not {type(actors).__name__}")
        self.actors = actors

    def setup(self, context: Context) -> None:
        """Called once on each shard, before its first request."""

    def produce(self, actor: ActorObject) -> Iterable[T]:
        """Runs on the actor, once for each request, and yields that request's items."""
        raise NotImplementedError(f"{type(self).__name__} needs a produce(self, actor) method that yields")

    def not_ready(self, shard: int) -> str | None:
        """Runs on the driver. Says why a shard must not be asked yet, or returns None if it may be."""
        return None

    def _group_after(self, upstream: ActorGroup | None) -> ActorGroup:
        return self.actors
