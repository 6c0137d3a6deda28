"""Gives each of a loss's passes its own random numbers, and collects the statistics that they move."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
from flax import nnx

from flowrl.policies import jax_compat
from flowrl.policies.constants import leaf_paths
from flowrl.policies.modes.flax_layers import set_mode
from flowrl.policies.modes.mode import Mode, in_mode
from flowrl.trees import Tree

Result = TypeVar("Result")


class LossScope:
    """Lasts while one loss is traced, for a network with statistics or random numbers. Other networks have none.

    Each pass runs on a copy of the module, so that all those that do not train see the same running statistics.

    Args:
        key: From which each pass gets its own, or None for no noise.
        trained: The module whose statistics may move, if any.

    Attributes:
        has_trained: Whether a pass asked for training mode.
    """

    def __init__(self, key: jax.Array | None, trained: nnx.Module | None = None) -> None:
        self.has_trained = False
        self._key, self._passes = key, itertools.count()
        self._trained = self._moved = trained
        self._before = _statistics(trained)
        self._trace = jax_compat.current_trace()

    @contextlib.contextmanager
    def opened(self, valid: jax.Array) -> Iterator[None]:
        """`valid` is the batch's, for the layers that the loss calls itself."""
        token = _SCOPE.set(self)
        try:
            with in_mode(Mode(training=None, valid=valid)):
                yield
        finally:
            _SCOPE.reset(token)

    def next_key(self) -> jax.Array | None:
        return None if self._key is None else jax.random.fold_in(self._key, next(self._passes))

    def modes(self, module: nnx.Module, training: bool | None, valid: Callable[[], jax.Array]) -> list[Mode]:
        """The mode that gives a pass's outputs, and any further one that it must run in to move the statistics."""
        self.has_trained |= bool(training)
        if training:
            return [Mode(True, self.next_key(), valid().reshape(-1))]
        modes = [Mode(False, self.next_key())]
        if training is None and self._before and self._records(module):
            modes.append(Mode(True, self.next_key(), valid().reshape(-1), dropout=False))
        return modes

    def moved(self) -> dict[str, jax.Array]:
        """The new value of each statistic that a pass has moved, or the loss itself, by path."""
        both = [*_statistics(self._moved).items(), *_statistics(self._trained).items()]
        return {path: value for path, value in both if value is not self._before[path]}

    def _records(self, module: nnx.Module) -> bool:
        """Nothing can be carried out of a transformation inside the loss, such as a gradient penalty's."""
        return module is self._trained and jax_compat.current_trace() == self._trace

    def _carry_on(self, module: nnx.Module, copy: nnx.Module) -> None:
        if self._records(module):
            nnx.update(copy, nnx.state(self._moved, nnx.BatchStat))
            self._moved = copy


_SCOPE: contextvars.ContextVar[LossScope | None] = contextvars.ContextVar("loss_scope", default=None)


def current_scope() -> LossScope | None:
    return _SCOPE.get()


def run_in(mode: Mode, module: nnx.Module, function: Callable[[Tree], Result]) -> Result:
    """`function(module)` in that mode. The module stays as it is."""
    if (scope := current_scope()) is not None or mode.key is not None:
        original, module = module, nnx.clone(module)
        set_mode(module, mode)
        if scope is not None and mode.training:
            scope._carry_on(original, module)
    with in_mode(mode):
        return function(module)


def _statistics(module: nnx.Module | None) -> dict[str, jax.Array]:
    leaves = [] if module is None else jax.tree.leaves_with_path(nnx.state(module, nnx.BatchStat))
    return dict(zip(leaf_paths(leaves), (leaf for _, leaf in leaves), strict=True))
