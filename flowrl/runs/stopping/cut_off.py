"""Tells whether a run may be cut off where it is, and which of its state is still sound afterwards."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from types import FrameType

import flowrl.dataflow as dataflow
import flowrl.envs as envs
import flowrl.rollout as rollout
import flowrl.runtime as runtime
from flowrl.dataflow.actors.placement import PlacementError
from flowrl.dataflow.failure import is_users
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.resource import Resource
from flowrl.dataflow.runner.run import Run
from flowrl.errors import ActorLostError, StageError
from flowrl.runs.reporting import progress, reporters
from flowrl.runs.saving.holders import Holder
from flowrl.runs.stopping.watchdog import CutOff
from flowrl.runtime.health import RayLostError
from flowrl.runtime.session import SESSION

Stack = Sequence[tuple[FrameType, int]]
"""Frames with their line numbers, the innermost first."""

_WAITING = tuple(f"{module.__name__}." for module in (dataflow, runtime, envs, rollout, progress, reporters))
"""The modules that wait for actors, envs, stages, reporters or a terminal, and change nothing that is saved.

They are imported, so that one which moves is an error here.
"""


def stack_at(frame: FrameType | None) -> Stack:
    return [] if frame is None else list(traceback.walk_stack(frame))


def stack_of(error: BaseException | None) -> Stack:
    """The frames that an exception and its causes have left."""
    stack: list[tuple[FrameType, int]] = []
    cut = isinstance(error, CutOff)
    while error is not None:
        stack += traceback.walk_tb(error.__traceback__)
        error = error.__cause__
    return stack[-2::-1] if cut else stack[::-1]  # The last frame of a CutOff is the handler that raised it.


def spares_driver(error: Exception) -> bool:
    """Whether an error came from losing actors or Ray, and not from code whose results are in doubt."""
    cause = error.error if isinstance(error, StageError) else error
    if isinstance(cause, ActorLostError | PlacementError | RayLostError):
        return True
    try:
        SESSION.raise_if_lost(ask=True)  # Ray raises errors of many kinds as it dies.
    except RayLostError:
        return True
    return False


def in_update(stack: Stack) -> bool:
    """Whether flowrl's own code is changing or writing a state, and not waiting for an actor or for users' code."""
    for frame, _ in stack:
        if _is_flowrls(frame):
            return not f"{frame.f_globals['__name__']}.".startswith(_WAITING)
        if is_users(frame.f_code.co_filename):
            return False
    return False


def place(stack: Stack) -> str:
    """The innermost line of the user's code that flowrl called, or else the innermost line."""
    depths = [depth for depth, (frame, _) in enumerate(stack) if _is_flowrls(frame)]
    called = stack[: max(depths, default=len(stack))]
    own = [entry for entry in called if is_users(entry[0].f_code.co_filename)]
    frame, line = (own or stack)[0]
    return f"{frame.f_code.co_filename}, line {line}, in {frame.f_code.co_name}"


def half_changed(run: Run, stack: Stack) -> list[str]:
    """The names of the user's stages and resources that have a state, and a method under way on this stack."""
    users = (frame for frame, _ in stack if not _is_flowrls(frame))
    under_way = {id(frame.f_locals.get("self")) for frame in users}
    holders: dict[str, Holder] = {**run.resources, **{name: node.operator for name, node in run.assembly.nodes.items()}}
    stateless = (Operator.get_state, Resource.get_state)
    return [name for name, one in holders.items() if id(one) in under_way and type(one).get_state not in stateless]


def _is_flowrls(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("flowrl."))
