"""Operators that work on any kind of item."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np

from flowrl.dataflow.context import Context, Item
from flowrl.dataflow.operator import In, Operator, Out
from flowrl.dataflow.plan.bases import T
from flowrl.errors import ConfigError, check_count
from flowrl.trees import State


class _Calls(Operator[In, Out]):
    """An operator that is all one function."""

    def __init__(self, function: Callable[[In], Item]) -> None:
        if not callable(function):
            raise ConfigError(f"{type(self).__name__} takes a function, not {function!r}")
        self.function = function

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # A deep copy of a bound method copies its object, and Tap(log.add) would fill the copy.
        return copy.copy(self)


class Map(_Calls[In, Out]):
    """Yields `function(item)` for each item.

    >>> list(Map(str.upper)("ab"))
    ['A', 'B']

    Args:
        function: Takes one item and returns one. Copies of the operator share the function, so keep any state that must
            be saved in an `Operator` of your own.

    Raises:
        ConfigError: `function` is not callable.
    """

    def __init__(self, function: Callable[[In], Out]) -> None:
        super().__init__(function)

    def process(self, item: In) -> Iterator[Out]:
        yield self.function(item)


class Filter(_Calls[T, T]):
    """Yields only the items for which `function(item)` is true.

    >>> list(Filter(lambda n: n > 1)([1, 2, 3]))
    [2, 3]

    Args:
        function: Takes one item and returns whether to keep it.

    Raises:
        ConfigError: `function` is not callable.
    """

    keeps_policy = True

    def process(self, item: T) -> Iterator[T]:
        if self.function(item):
            yield item


class Tap(_Calls[T, T]):
    """Calls `function(item)` for its side effect, and yields the item unchanged.

    To collect items in a test, use `Tap(seen.append)` on the driver. A list in an attribute of your own operator would
    stay empty, because each run works on a deep copy of the operator.

    >>> list(Tap(print)([1]))
    1
    [1]

    Args:
        function: Takes one item. Its result is ignored.

    Raises:
        ConfigError: `function` is not callable.
    """

    keeps_policy = True

    def process(self, item: T) -> Iterator[T]:
        self.function(item)
        yield item


class Flatten(Operator[Iterable[T], T]):
    """Takes iterables, and yields their elements one at a time.

    >>> list(Flatten()([[1, 2], [], [3]]))
    [1, 2, 3]
    """

    def process(self, item: Iterable[T]) -> Iterator[T]:
        yield from item


class Holding(Operator[T, Out]):
    """An operator whose state is a list of the items that it holds back."""

    def __init__(self) -> None:
        self._items: list[T] = []

    def _take_all(self) -> list[T]:
        items, self._items = self._items, []
        return items

    def held(self) -> int:
        return len(self._items)

    def get_state(self) -> dict[str, State]:
        return {"items": list(self._items)}

    def set_state(self, state: dict[str, State]) -> None:
        self._items = list(state["items"])


class Chunk(Holding[T, list[T]]):
    """Groups consecutive items into lists of a fixed size.

    When the input ends, the remaining items are yielded as a shorter list. The operator's state is the unfinished list.

    >>> list(Chunk(2)(range(5)))
    [[0, 1], [2, 3], [4]]

    Args:
        size: The number of items in each list.

    Raises:
        ConfigError: `size` is not a whole number of at least 1.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = check_count("Chunk", "size", size)

    def process(self, item: T) -> Iterator[list[T]]:
        self._items.append(item)
        if len(self._items) >= self.size:
            yield self._take_all()

    def flush(self) -> Iterator[list[T]]:
        if self._items:
            yield self._take_all()


class Shuffle(Holding[T, T]):
    """Yields each item once, in a random order within a sliding window.

    The operator's state is the items in the window and its random generator.

    >>> sorted(Shuffle(3)(range(5)))
    [0, 1, 2, 3, 4]

    Args:
        size: The number of items that each output is drawn from.

    Raises:
        ConfigError: `size` is not a whole number of at least 1.
    """

    keeps_policy = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = check_count("Shuffle", "size", size)

    def setup(self, context: Context) -> None:
        self._rng = np.random.default_rng(context.seed)

    def process(self, item: T) -> Iterator[T]:
        self._items.append(item)
        if len(self._items) >= self.size:
            yield self._draw()

    def flush(self) -> Iterator[T]:
        while self._items:
            yield self._draw()

    def _draw(self) -> T:
        index = self._rng.integers(len(self._items))
        self._items[index], self._items[-1] = self._items[-1], self._items[index]
        return self._items.pop()

    def get_state(self) -> dict[str, State]:
        return {**super().get_state(), "rng": self._rng.bit_generator.state}

    def set_state(self, state: dict[str, State]) -> None:
        super().set_state(state)
        self._rng.bit_generator.state = state["rng"]


class Take(Operator[T, T]):
    """Yields the first `count` items, and then stops the stages before it.

    Before a gather, each actor counts its own items. The operator's state is the number of items that it has seen.

    >>> import itertools
    >>> list(Take(3)(itertools.count()))
    [0, 1, 2]

    Args:
        count: The number of items to yield.

    Raises:
        ConfigError: `count` is not a whole number of at least 0.
    """

    keeps_policy = passes_references = True

    def __init__(self, count: int) -> None:
        self.count = check_count("Take", "count", count, minimum=0)
        self.set_state({"seen": 0})

    def process(self, item: T) -> Iterator[T]:
        self.set_state({"seen": self._seen + 1})
        yield item

    def get_state(self) -> dict[str, int]:
        return {"seen": self._seen}

    def set_state(self, state: dict[str, int]) -> None:
        self._seen = state["seen"]
        self.finished = self._seen >= self.count
