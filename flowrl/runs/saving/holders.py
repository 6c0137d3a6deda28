"""The parts of a run that have a state, and how a checkpoint knows each of them again."""

from __future__ import annotations

from typing import Protocol, TypedDict

from flowrl.dataflow.resource import Resource, held_resources
from flowrl.dataflow.runner.pipeline import PassOn
from flowrl.dataflow.runner.run import Run
from flowrl.learning.single_trainer import as_trainer
from flowrl.learning.trainer import Trainer
from flowrl.runs.saving.state import check_storable
from flowrl.trees import State


class Holder(Protocol):
    """A resource, an operator or a schedule."""

    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...


class Entry(TypedDict):
    """What a checkpoint keeps under a holder's name."""

    kind: str
    uses: list[str]
    state: State


def stages_of(run: Run) -> dict[str, Holder]:
    """The operators and schedules on the driver, by name."""
    operators = {name: node.operator for name, node in run.assembly.nodes.items()}
    return {**{name: op for name, op in operators.items() if not isinstance(op, PassOn)}, **run.assembly.schedules}


def check_saveable(run: Run) -> None:
    """Finds a state that cannot be stored at the start, rather than at the first checkpoint."""
    holders: dict[str, Holder] = {**run.resources, **stages_of(run)}
    for name, holder in holders.items():
        if is_users_object(holder):
            state_of(name, holder)
        elif isinstance(holder, Trainer):
            for path, value in as_trainer(holder).users_data().items():
                checked(name, value, path)


def state_of(name: str, holder: Holder) -> State:
    return checked(name, holder.get_state())


def checked(name: str, value: State, path: str = "state") -> State:
    """Returns the value if a checkpoint can hold it."""
    check_storable(value, f"{name}: its {path}")
    return value


def entry_of(holder: Holder, state: State) -> Entry:
    return {"kind": kind_of(holder), "uses": [used.name for used in held_resources(holder)], "state": state}


def kind_of(holder: object) -> str:
    """The name of the user's class that defines the state's form, or else of the nearest class of flowrl's.

    That one is public, so its name is kept for good, whichever private base its `get_state` moves to.
    """
    kinds = type(holder).__mro__
    kind = next(kind for kind in kinds if "get_state" in vars(kind) or kind.__module__.startswith("flowrl."))
    if kind.__module__.startswith("flowrl.") and issubclass(kind, Resource) and kind.stored_kind is not None:
        return kind.stored_kind
    return kind.__name__


def is_users_object(holder: object) -> bool:
    return not type(holder).__module__.startswith("flowrl.")
