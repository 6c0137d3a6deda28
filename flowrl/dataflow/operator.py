"""Operators: the stages that turn items into other items."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar

from flowrl.dataflow.context import Context, Item
from flowrl.dataflow.plan.step import Branching, Step, name_steps
from flowrl.errors import WiringError

if TYPE_CHECKING:
    from flowrl.dataflow.stream import Stream

In = TypeVar("In")
Out = TypeVar("Out")
Next = TypeVar("Next")


class Operator(Step, Generic[In, Out]):
    """A stage that takes one item at a time and yields any number of items for it.

    An operator is a description. Every run, shard and call works on a fresh copy of it, and the copies
    share only the resources in its attributes. Call it on any iterable to try it:

    >>> class Double(Operator):
    ...     def process(self, item):
    ...         yield 2 * item
    >>> list(Double()([1, 2, 3]))
    [2, 4, 6]
    >>> list((Double() | Double())([1, 2, 3]))
    [4, 8, 12]
    """

    context: Context
    """Set just before `setup()`."""

    finished: bool = False
    """Set this to take no more items. The operator is flushed, and its upstream stops."""

    driver_only: bool = False
    """Whether it is a mistake to put it before a gather, where it would run on each actor."""

    __array_ufunc__ = None  # Or NumPy would take `array | operator` for an operation on each element.

    def setup(self, context: Context) -> None:
        """Called once on each copy, where it will run, before its first item."""

    def process(self, item: In) -> Iterable[Out]:
        """Yields finitely many items for one item. It never waits for input and never changes `item`."""
        raise NotImplementedError(f"{type(self).__name__} needs a process(self, item) method that yields")

    def flush(self) -> Iterable[Out]:
        """Yields what is left when the input has ended."""
        return ()

    def get_state(self) -> Any:
        """Returns what must survive a restart: numbers, text, arrays and batches, in dicts and lists."""
        return None

    def set_state(self, state: Any) -> None:
        """Takes back what `get_state()` returned, after `setup()`."""

    def held(self) -> int:
        """How many items it is holding back. The profile shows this as its queue depth."""
        return 0

    def __call__(self, items: Iterable[In]) -> Iterator[Out]:
        from flowrl.dataflow.runner.run import Run  # Runs are made of operators, so this cannot be at the top.

        return Run(self.__ror__(items).stages, whole_plan=False).results()

    def __or__(self, other: Operator[Out, Next]) -> Operator[In, Next]:
        if not isinstance(other, Operator):
            raise not_an_operator(other)
        return Chain(self, other)

    def __ror__(self, items: Iterable[In]) -> Stream[Out]:
        from flowrl.dataflow.stream import Stream

        return Stream(items) | self


AnyOperator: TypeAlias = Operator[Item, Item]


class Chain(Operator[Any, Any]):
    """What `a | b` makes. In a plan it becomes one stage for each part."""

    def __init__(self, *operators: Operator[Any, Any]) -> None:
        self.parts = tuple(part for operator in operators for part in unchain(operator))

    def named(self, name: str) -> Self:
        raise WiringError(f"{self!r} is several stages, so it cannot be named {name!r}; name each of them")

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.parts))


class Fork(Branching, Operator[Any, Any]):
    """Hands each item to every branch, in order and with no queue, and yields what the branches yield.

    >>> from flowrl import Filter, Map
    >>> list(Fork(odd=Filter(lambda n: n % 2), negated=Map(lambda n: -n))([1, 2]))
    [1, -1, -2]
    """

    def __init__(self, **branches: Operator[Any, Any]) -> None:
        if not branches:
            raise WiringError("Fork needs at least one branch, as in Fork(name=operator)")
        for operator in branches.values():
            if not isinstance(operator, Operator):
                raise not_an_operator(operator)
        self._branches = {name: name_steps(unchain(operator)) for name, operator in branches.items()}

    def process(self, item: Any) -> Iterator[Any]:
        yield item  # The pipeline connects this stage to every branch.

    def __repr__(self) -> str:
        return f"Fork({', '.join(self._branches)})"


def unchain(step: Step) -> tuple[Step, ...]:
    """The steps that `step` stands for."""
    return step.parts if isinstance(step, Chain) else (step,)


def not_an_operator(value: object) -> WiringError:
    """The error for something that was put where an operator belongs."""
    if isinstance(value, type) and issubclass(value, Step):
        return WiringError(f"{value.__name__} is a class; write {value.__name__}(...) to make a stage of it")
    if isinstance(value, Step):
        return WiringError(f"{value!r} is not an operator; join it to a stream, as in source | operator | {value!r}")
    hint = "; wrap a function in Map(...)" if callable(value) else ""
    return WiringError(f"a plan's stages must be operators, not {type(value).__name__}{hint}")
