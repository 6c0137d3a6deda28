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
    """The stage's `Context`, which the run sets just before it calls `setup()`."""

    finished: bool = False
    """Set this to True to take no more items. The run then flushes the operator and stops the stages before it."""

    driver_only: bool = False
    """Whether the operator must run on the driver. If True, placing it before a gather is a `WiringError`."""

    def setup(self, context: Context) -> None:
        """Prepares one copy of the operator, in the process where the copy runs, before its first item.

        Compile functions and open files here, and not in `__init__`, whose results must be copied and pickled.

        Args:
            context: The same object as `self.context`.
        """

    def process(self, item: In) -> Iterable[Out]:
        """Yields the outputs for one item. Every subclass must define this method.

        Args:
            item: The input. Do not change it, because other stages may hold the same object.

        Returns:
            A finite number of items, which may be none. The method must never wait for more input.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a process(self, item) method that yields")

    def flush(self) -> Iterable[Out]:
        """Yields the items that the operator still holds when its input has ended."""
        return ()

    def get_state(self) -> State:
        """Returns everything that `process` changes, for a checkpoint, which can be taken between any two items.

        The state may hold numbers, text, arrays, batches and episodes, in dicts, lists and tuples. Checkpoints do not
        use pickle, so other objects must be converted.
        """
        return None

    def set_state(self, state: State) -> None:
        """Restores the operator when a run resumes. The run calls this method after `setup()`.

        Args:
            state: What `get_state()` returned in the stage of the same name and class.
        """

    def held(self) -> int:
        """Returns the number of items that the operator is holding back, which the profile shows as its queue depth."""
        return 0


class Source(Step):
    """An iterable, read on the driver."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.open: Callable[[], Iterator[Item]] = lambda: iter(items)


class BaseParallelSource(Step, Generic[T]):
    """A source with one shard on each actor of a group."""

    context: Context
    """The stage's `Context`, which the run sets just before it calls `setup()`."""

    finished: bool = False
    """Set this to True in `produce` to stop the requests to this actor."""

    def __init__(self, actors: ActorGroup) -> None:
        if not isinstance(actors, ActorGroup):
            raise ConfigError(f"{type(self).__name__} takes a group of actors, not {type(actors).__name__}")
        self.actors = actors

    def setup(self, context: Context) -> None:
        """Prepares one actor's copy of the source, on that actor, before its first request.

        Args:
            context: The same object as `self.context`.
        """

    def produce(self, actor: ActorObject) -> Iterable[T]:
        """Yields the items of one request, on the actor. Every subclass must define this method.

        Args:
            actor: The object that the actor holds.

        Returns:
            A finite number of items, which may be none.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a produce(self, actor) method that yields")

    def not_ready(self, shard: int) -> str | None:
        """Tells the driver whether to hold back the requests to one actor. This method runs on the driver.

        Args:
            shard: The actor's index.

        Returns:
            What the actor is waiting for, as a phrase for messages, or None if the actor may be asked.
        """
        return None

    def _group_after(self, upstream: ActorGroup | None) -> ActorGroup:
        return self.actors
