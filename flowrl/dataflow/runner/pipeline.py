"""Pushes items through a graph of stages, timing each. The same code runs on the driver and on actors."""

from __future__ import annotations

import copy
import logging
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Final, TypeVar

from flowrl.dataflow.context import Context, Item
from flowrl.dataflow.failure import Failure, RowsLostError, StageFailedError
from flowrl.dataflow.plan.bases import BaseOperator, BaseParallelSource, T
from flowrl.dataflow.plan.step import Site, Stages, Step, locate
from flowrl.dataflow.timing import BORROWED, Span, StageStats, Totals

logger = logging.getLogger("flowrl")

Runnable = TypeVar("Runnable", bound=BaseOperator[Item, Item] | BaseParallelSource[Item])

NOTHING: Final = object()
"""Stands for "no item yet". It never enters a stream."""

# An entry of a pipeline's stack holds an item for a node to take, or its outputs, or its last outputs.
_INPUT, _OUTPUTS, _LAST_OUTPUTS = range(3)


class Node:
    """A running stage."""

    __slots__ = (
        "cancelled", "closed", "inputs", "last", "name", "open_inputs", "operator", "plain_type", "stats", "targets",
    )  # fmt: skip

    def __init__(self, name: str, operator: BaseOperator[Item, Item], inputs: Iterable[Node]) -> None:
        self.name = name
        self.operator = operator
        self.inputs = list(inputs)
        self.targets: list[Node] = []
        self.open_inputs = len(self.inputs)
        self.closed = False  # It takes no more items.
        self.cancelled = False  # Nobody wants its items.
        self.last: Item = NOTHING
        self.plain_type: type | None = None  # A type of its items that is known not to be a JAX array.
        self.stats = StageStats()
        for node in self.inputs:
            node.targets.insert(0, self)  # Reversed, so that the first branch ends up on top of the stack.

    def wait_for(self, item: Item) -> None:
        """Waits for an item that is a JAX array, or the stage that reads it would pay for it."""
        if hasattr(type(item), "block_until_ready"):
            item.block_until_ready()
        else:
            self.plain_type = type(item)

    def flush(self) -> Iterator[Item]:
        yield from yielded(self.operator.flush(), "flush")

    def totals(self) -> Totals:
        stats = self.stats
        first_s = stats.own_s if stats.items_in <= 1 else stats.first_s
        return stats.items_in, stats.items_out, stats.own_s, first_s, self.operator.held()


class PassOn(BaseOperator[Item, Item]):
    """The operator of a node that only marks a place: a source, a gather or a merge."""

    def process(self, item: Item) -> Iterator[Item]:
        yield item


class Pipeline:
    """Nodes, and a stack of the work that is under way in them.

    The stack is explicit, rather than nested generators, so that the runner can stop between any two
    items and an interrupt does not end the run.
    """

    def __init__(
        self, make_context: Callable[[str, Step], Context], *, actor: str | None = None, shared: Iterable[object] = ()
    ) -> None:
        self._shared = {id(value): value for value in shared}
        self.nodes: list[Node] = []
        self.spans: list[Span] | None = None
        self._make_context = make_context
        self._actor = actor
        self._stack: list[tuple[Node, Item, int]] = []
        self._last_lost: dict[str, object] = {}

    def add_junction(self, name: str, inputs: Iterable[Node] = ()) -> Node:
        """Adds a node that passes items on."""
        self.nodes.append(Node(name, PassOn(), inputs))
        return self.nodes[-1]

    def add(self, site: Site, inputs: Iterable[Node]) -> Node:
        """Adds a fresh copy of an operator, set up, or a junction for any other stage."""
        if site.branches or not isinstance(site.step, BaseOperator):
            return self.add_junction(site.name, inputs)
        self.nodes.append(Node(site.name, self.set_up(site.name, site.step), inputs))
        return self.nodes[-1]

    def add_operators(self, stages: Stages, prefix: str, entries: list[Node]) -> None:
        """Adds stages that are fed by `entries`."""
        nodes: dict[Site, Node] = {}
        for site in locate(stages, prefix):
            nodes[site] = self.add(site, [nodes[earlier] for earlier in site.inputs] or entries)

    def set_up(self, name: str, step: Runnable) -> Runnable:
        """Returns a fresh copy of an operator or source, with its context."""
        try:
            fresh = fresh_copy(step, self._shared)
            object.__setattr__(fresh, "context", self._make_context(name, fresh))  # It may be a frozen dataclass.
            fresh.setup(fresh.context)
        except Exception as error:
            raise self.blame(error, name) from error
        return fresh

    def blame(self, error: BaseException, stage: str) -> StageFailedError:
        """Wraps an exception with the place where it was raised."""
        return StageFailedError(Failure.of(error, stage, self._actor))

    def begin(self) -> None:
        """Closes the operators that are finished before their first item, as `Take(0)` is."""
        for node in self.nodes:
            if node.operator.finished and not node.closed:
                self._close(node)

    def push(self, node: Node, items: Iterable[Item], *, then_end: bool = False) -> None:
        """Makes `node` yield these items, and perhaps end."""
        self._stack.append((node, iter(items), _LAST_OUTPUTS if then_end else _OUTPUTS))

    def pump(self) -> Item:
        """Works, depth first, until an item leaves the last stage. Returns it, or `NOTHING` when idle."""
        stack = self._stack
        if not stack:
            return NOTHING
        clock, spans = time.perf_counter, self.spans
        now, borrowed_s = clock(), BORROWED.seconds
        while stack:
            node, work, kind = stack[-1]
            if node.cancelled:
                stack.pop()
                continue
            stats = node.stats
            try:
                if kind == _INPUT:
                    stats.count_input()
                    work = node.operator.process(work)
                    if type(work) is not types.GeneratorType:
                        work = iter(yielded(work, "process"))
                    stack[-1] = node, work, _OUTPUTS
                item = next(work, NOTHING)
                if item is not NOTHING and type(item) is not node.plain_type:
                    node.wait_for(item)
            except RowsLostError as error:
                self._drop(node, error)
                item = NOTHING
            except Exception as error:
                raise self.blame(error, node.name) from error
            started, now = now, clock()
            borrowed_before_s, borrowed_s = borrowed_s, BORROWED.seconds
            stats.own_s += now - started - (borrowed_s - borrowed_before_s)
            if spans is not None:
                spans.append((node.name, started, now - started))
            if item is NOTHING:
                stack.pop()
                if kind == _LAST_OUTPUTS:
                    self._pass_end(node)
                elif node.operator.finished and not node.closed:
                    self._close(node)
                continue
            stats.items_out += 1
            node.last = item
            if not node.targets:
                return item
            for target in node.targets:
                if not target.closed:
                    stack.append((target, item, _INPUT))
        return NOTHING

    def take_spans(self) -> list[Span]:
        """The spans since the last call, in wall-clock time."""
        if not self.spans:
            return []
        to_wall_clock = time.time() - time.perf_counter()
        spans = [(name, started + to_wall_clock, took_s) for name, started, took_s in self.spans]
        self.spans.clear()
        return spans

    def _drop(self, node: Node, error: RowsLostError) -> None:
        """Gives up the item for which a stage read a lost batch. One that reads it again would never get further."""
        if error.batch is None or self._last_lost.get(node.name) is error.batch:
            raise self.blame(error, node.name) from error
        logger.warning("%s: %s, so the item is dropped", node.name, error)
        if all(error.batch is not counted for counted in self._last_lost.values()):
            node.operator.context.count("rows_dropped", error.rows)
        self._last_lost[node.name] = error.batch

    def _pass_end(self, node: Node) -> None:
        for target in node.targets:
            target.open_inputs -= 1
            if target.open_inputs == 0 and not target.closed:
                self._close(target)

    def _close(self, node: Node) -> None:
        node.closed = True
        self._stack.append((node, node.flush(), _LAST_OUTPUTS))
        unwanted = list(node.inputs)
        while unwanted:
            earlier = unwanted.pop()
            if not earlier.cancelled and all(target.closed for target in earlier.targets):
                earlier.cancelled = earlier.closed = True
                unwanted += earlier.inputs


def fresh_copy(value: T, replacing: dict[int, object] | None = None) -> T:
    """A deep copy that shares resources, or puts the given stand-ins in their place."""
    try:
        return copy.deepcopy(value, dict(replacing or {}))
    except TypeError as error:
        error.add_note(
            "Every run works on a copy of each stage. Open files and locks in setup(), or hold them in a Resource."
        )
        raise


def yielded(outputs: Iterable[Item], method: str) -> Iterable[Item]:
    """What a method returned, unless that looks like one item, which iterating would take apart."""
    if type(outputs) not in (tuple, list) and not isinstance(outputs, Iterator):  # A named tuple is one item.
        remedy = "to yield nothing, return ()" if outputs is None else "write yield in place of return"
        raise TypeError(f"{method}() must yield its items, but it returned {type(outputs).__name__}; {remedy}")
    return outputs
