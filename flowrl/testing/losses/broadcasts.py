"""Finds where a traced function broadcasts a batch's rows against each other."""

from __future__ import annotations

import pathlib
from collections.abc import Iterator

import flax
import jax
import optax

from flowrl.policies.jax_compat import Atom, Equation, Trace, is_trace, shape_of

_MEANT = ("dot_general", "iota")
"""Operations that give a number for each pair of rows only when asked to."""

_LIBRARIES = tuple(str(pathlib.Path(library.__file__ or "").parent) for library in (jax, flax, optax))


def first_broadcast(trace: Trace, columns: int) -> str | None:
    """Describes the first operation that makes two axes of rows out of one, and says where it is in the source.

    An axis of rows is one whose size is a multiple of `columns`, which should be a prime that no other size has.
    """

    def pairs_rows(atom: Atom) -> bool:
        return sum(size > 0 and size % columns == 0 for size in shape_of(atom).shape) > 1

    for equation, callers in _equations(trace, ()):
        made = [atom for atom in equation.outvars if pairs_rows(atom)]
        if made and equation.primitive.name not in _MEANT and not any(map(pairs_rows, equation.invars)):
            given = " and ".join(str(list(shape_of(atom).shape)) for atom in equation.invars)
            place = next(filter(None, map(_place, (equation, *callers))), "")
            return f"{place}`{equation.primitive.name}` broadcasts {given} to {list(shape_of(made[0]).shape)}"
    return None


def _equations(trace: Trace, callers: tuple[Equation, ...]) -> Iterator[tuple[Equation, tuple[Equation, ...]]]:
    """The innermost operations in order, each with the calls and loops around it, nearest first."""
    for equation in trace.jaxpr.eqns:
        parameters = [part for one in equation.params.values() for part in (one if type(one) is tuple else (one,))]
        if inner := [part for part in parameters if is_trace(part)]:
            for part in inner:
                yield from _equations(part, (equation, *callers))
        else:
            yield equation, callers


def _place(equation: Equation) -> str:
    if (traceback := equation.source_info.traceback) is None:
        return ""
    for frame in traceback.frames:
        if not frame.file_name.startswith(_LIBRARIES):
            return f"at {frame.file_name}:{frame.line_num}, "
    return ""
