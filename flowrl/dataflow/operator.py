"""Operators: the stages that turn items into other items."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Self, TypeAlias, TypeVar

from flowrl.dataflow.context import Item
from flowrl.dataflow.plan.bases import BaseOperator
from flowrl.dataflow.plan.step import Branching, Composite, name_steps, not_an_operator, unchain
from flowrl.dataflow.runner.run import Run
from flowrl.dataflow.stream import Stream
from flowrl.errors import WiringError

In = TypeVar("In")
Out = TypeVar("Out")
Next = TypeVar("Next")


class Operator(BaseOperator[In, Out]):
    """The base class of stages that take one item at a time and yield any number of items for it.

    A subclass defines `process`, and any of the other members that it needs. An operator never waits for input, because
    only sources wait. The runner can therefore wait on all sources at once, and any operator also works on a list: call
    the operator on an iterable to get an iterator over its outputs. `a | b` chains two operators into one.

    >>> class Double(Operator):
    ...     def process(self, item):
    ...         yield 2 * item
    >>> list(Double()([1, 2, 3]))
    [2, 4, 6]
    >>> list((Double() | Double())([1, 2, 3]))
    [4, 8, 12]

    The object that you make is only a description. Every run, every actor and every call works on a fresh deep copy,
    and the copies share only the `Resource`s in their attributes. Checkpoints save the state of the operators on the
    driver. An operator on an actor starts empty after a resume, and after a restart of that actor.
    """

    __array_ufunc__ = None  # Or NumPy would take `array | operator` for an operation on each element.

    def __call__(self, items: Iterable[In]) -> Iterator[Out]:
        return Run(self.__ror__(items).stages, whole_plan=False).results()

    def __or__(self, other: Operator[Out, Next]) -> Operator[In, Next]:
        if not isinstance(other, Operator):
            raise not_an_operator(other)
        return Chain(self, other)

    def __ror__(self, items: Iterable[In]) -> Stream[Out]:
        return Stream(items) | self


AnyOperator: TypeAlias = Operator[Item, Item]


class Chain(Composite, AnyOperator):
    """What `a | b` makes. In a plan it becomes one stage for each part."""

    def __init__(self, *operators: AnyOperator) -> None:
        self.parts = tuple(part for operator in operators for part in unchain(operator))

    def named(self, name: str) -> Self:
        raise WiringError(f"{self!r} is several stages, so it cannot be named {name!r}; name each of them")

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.parts))


class Fork(Branching, AnyOperator):
    """Hands each item to several branches of operators, and yields everything that the branches yield.

    The branches run one after the other, in the order given, with no queue between them. They all receive the same
    object, so no branch may change it.

    >>> from flowrl import Filter, Map
    >>> list(Fork(odd=Filter(lambda n: n % 2), negated=Map(lambda n: -n))([1, 2]))
    [1, -1, -2]

    Args:
        **branches: An operator, or a chain of operators, under each branch's name. The name becomes part of the full
            names of the branch's stages, as in `Fork/odd/Filter`.

    Raises:
        WiringError: There is no branch, or a branch is not an operator.
    """

    def __init__(self, **branches: AnyOperator) -> None:
        if not branches:
            raise WiringError("Fork needs at least one branch, as in Fork(name=operator)")
        for operator in branches.values():
            if not isinstance(operator, Operator):
                raise not_an_operator(operator)
        self._branches = {name: name_steps(unchain(operator)) for name, operator in branches.items()}

    def process(self, item: Item) -> Iterator[Item]:
        yield item  # The pipeline connects this stage to every branch.

    def __repr__(self) -> str:
        return f"Fork({', '.join(self._branches)})"
