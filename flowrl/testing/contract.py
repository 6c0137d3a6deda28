"""The check that an operator keeps the promises which plans rely on."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import cloudpickle

from flowrl.dataflow.actors.group import start_on
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.dataflow.failure import StageFailedError
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.step import Stages, not_an_operator, walk
from flowrl.dataflow.plan.wiring import check_wiring, plan_resources
from flowrl.dataflow.resource import close_resources
from flowrl.dataflow.stream import Stream
from flowrl.dataflow.telemetry import Telemetry
from flowrl.errors import ConfigError, FlowrlError
from flowrl.runs.saving.state import check_storable
from flowrl.testing.bench import Bench
from flowrl.testing.fingerprint import Fingerprint, difference, fingerprint
from flowrl.trees import State

In = TypeVar("In")
Out = TypeVar("Out")

_COPY_THE_INPUT = "change a copy, or use batch.replace(...): other branches and stages hold the same item"


def check_operator(operator: Operator[In, Out], items: Iterable[In]) -> list[Out]:
    """Checks that an operator is safe in any plan, by running it on the given items in several ways.

    The operator must keep these rules:

    - It changes neither its inputs nor the outputs that it has yielded, because other stages hold the same objects.
    - It gives the same outputs, counters and resource states on a second run. Random numbers must come from
      `context.seed`, and state must not live in a class or a global.
    - It also gives them when it is saved and restored into a fresh copy after every item, because a checkpoint can come
      between any two items.
    - Its state holds only what a checkpoint can store without pickle.
    - It holds nothing back after `flush()`, wherever the input ends. The check knows that an item is held back if
      `held()` says so, or if the item itself is in the state.
    - It can be pickled, and runs with handles in place of its resources, as it would on a worker. This rule does not
      apply to an operator that is `driver_only`.

    Chains and forks are checked stage by stage. The operator's resources are started afresh, inline, for each run.

    >>> from flowrl import Chunk
    >>> check_operator(Chunk(2), range(5))
    [[0, 1], [2, 3], [4]]

    Args:
        operator: An operator, or a chain of operators.
        items: The inputs. The check sees only the behaviour that these bring out, so give enough of them to fill and
            empty whatever the operator keeps.

    Returns:
        The operator's outputs in an ordinary run.

    Raises:
        AssertionError: The operator breaks a rule. The message says what to change.
        StageError: The operator raised an exception in an ordinary run.
        ConfigError: `operator` is not an operator, there are no items, or one of its resources is already running.
    """
    if not isinstance(operator, Operator):
        raise not_an_operator(operator)
    trial = _Trial(operator, list(items))
    outputs, expected = trial.run()
    if problem := difference(expected, trial.run()[1]):
        raise trial.failure(
            f"gives other results on a second run: {problem}",
            "draw random numbers from context.seed, and keep state in attributes, not in the class or a global",
        )
    if problem := difference(expected, trial.run(restoring=True)[1]):
        raise trial.failure(
            f"gives other results when it is saved and restored after every item: {problem}",
            "return everything that process() changes from get_state(), and take it back in set_state()",
        )
    trial.check_flushing()
    if not any(isinstance(step, Operator) and step.driver_only for _, step in walk(trial.stages)):
        trial.check_on_worker()
    return outputs


class _Trial(Generic[In, Out]):
    def __init__(self, operator: Operator[In, Out], items: list[In]) -> None:
        if not items:
            raise ConfigError("check_operator needs some items to try the operator on")
        plan = (Stream(items) | operator).stages
        check_wiring(plan, whole_plan=False)
        self.stages: Stages = plan[1:]
        self._label = " | ".join(stage.name for stage in self.stages)
        self._items = items
        self._resources = plan_resources(plan)
        if running := [name for name, resource in self._resources.items() if resource.running]:
            raise ConfigError(
                f"check_operator starts {running[0]!r} afresh for each run; call it outside the with block"
            )

    def failure(self, problem: str, remedy: str, stage: str | None = None) -> AssertionError:
        return AssertionError(f"{stage or self._label} {problem}.\nTo fix it, {remedy}.")

    def run(self, *, restoring: bool = False) -> tuple[list[Out], Fingerprint]:
        """The outputs, and a fingerprint of everything that the run led to."""
        items = copy.deepcopy(self._items)
        outputs: list[Out] = []
        given = fingerprint(items, "items")
        when_yielded: list[Fingerprint] = []

        def collect(bench: Bench) -> None:
            for output in bench:
                when_yielded.append(fingerprint(output, f"outputs[{len(outputs)}]"))
                outputs.append(output)

        with self._started("fails after it is saved and restored" if restoring else None) as telemetry:
            collect(bench := Bench(self.stages, telemetry))
            for item in items:
                if restoring and not bench.finished:
                    collect(bench := Bench(self.stages, telemetry, states=self._save(bench)))
                bench.feed(item)
                collect(bench)
            if restoring and not bench.finished:
                collect(bench := Bench(self.stages, telemetry, states=self._save(bench)))
            bench.end()
            collect(bench)
            states = {name: resource.get_state() for name, resource in self._resources.items()}
            effects = fingerprint(telemetry.counters, "counters") + fingerprint(states, "resources")
        if problem := difference(given, fingerprint(items, "items")):
            raise self.failure(f"changes its input: {problem}", _COPY_THE_INPUT)
        for index, (output, before) in enumerate(zip(outputs, when_yielded, strict=True)):
            if problem := difference(before, fingerprint(output, f"outputs[{index}]")):
                raise self.failure(
                    f"changes an item after yielding it: {problem}", "yield a copy, or start a new list or array"
                )
        return outputs, fingerprint(outputs, "outputs") + effects

    def check_flushing(self) -> None:
        """Ends the input after each item in turn, on a restored copy."""
        with self._started("fails when its input ends early") as telemetry:
            list(bench := Bench(self.stages, telemetry))
            for count, item in enumerate(copy.deepcopy(self._items), 1):
                yielded = {name: node.stats.items_out for name, node in bench.nodes.items()}
                kept_before = {name: _kept(node.operator.get_state()) for name, node in bench.nodes.items()}
                bench.feed(item)
                list(bench)
                if bench.finished:
                    return  # Stages upstream of a finished one are dropped, not flushed.
                ending = Bench(self.stages, telemetry, states=self._save(bench))
                list(ending)
                ending.end()
                list(ending)
                for name, flushed in ending.nodes.items():
                    # Few operators define held(), so also look for an input that went into the state and stayed.
                    node, kept = bench.nodes[name], _kept(flushed.operator.get_state())
                    silent = node.stats.items_out == yielded[name] and not flushed.stats.items_out
                    inputs = [fingerprint(earlier.last, "") for earlier in node.inputs]
                    swallowed = silent and any(kept.count(one) > kept_before[name].count(one) for one in inputs)
                    if not flushed.cancelled and (flushed.operator.held() or swallowed):
                        raise self.failure(
                            f"still holds items back after flush(), when the input ends after {count} of them",
                            "yield them in flush() and forget them, or only forget them there if they are to be lost",
                            name,
                        )

    def check_on_worker(self) -> None:
        with self._started(None):
            try:
                bench = Bench.on_worker(self.stages)
                for item in copy.deepcopy(self._items):
                    cloudpickle.dumps(list(bench))
                    bench.feed(item)
                cloudpickle.dumps(list(bench))
                bench.end()
                cloudpickle.dumps(list(bench))
            except Exception as error:
                cause = error.failure.to_error() if isinstance(error, StageFailedError) else error
                raise self.failure(
                    f"cannot run on a worker: {cause}",
                    "hold and yield only what can be pickled, make the rest in setup(), and read weights with "
                    "context.weights(learner); or set driver_only = True if it belongs after the gather",
                ) from cause

    def _save(self, bench: Bench) -> dict[str, State]:
        states = {name: node.operator.get_state() for name, node in bench.nodes.items()}
        for name, state in states.items():
            try:
                check_storable(state)
            except (FlowrlError, TypeError, ValueError) as error:
                raise self.failure(
                    f"has a state that a checkpoint cannot store: {error}",
                    "convert it in get_state(), and convert it back in set_state()",
                    name,
                ) from None
        return copy.deepcopy(states)

    @contextlib.contextmanager
    def _started(self, on_error: str | None) -> Iterator[Telemetry]:
        resources = list(self._resources.values())
        start_on(InlineExecutor(), resources)
        try:
            yield Telemetry(self._resources)
        except StageFailedError as failed:
            error = failed.failure.to_error()
            if "read-only" in failed.failure.summary:
                raise self.failure(f"writes to its input: {error}", _COPY_THE_INPUT) from error
            if on_error is not None:
                raise self.failure(
                    f"{on_error}: {error}", "make set_state() and flush() work on a fresh copy, after any item"
                ) from error
            raise error from error.__cause__
        finally:
            close_resources(resources)


def _kept(state: State, *, listed: bool = False) -> list[Fingerprint]:
    """Everything in a state that could be an item. A number outside a list is more likely a count."""
    found = [] if isinstance(state, int | float | None) and not listed else [fingerprint(state, "")]
    if isinstance(state, dict | list | tuple):
        for part in state.values() if isinstance(state, dict) else state:
            found += _kept(part, listed=not isinstance(state, dict))
    return found
