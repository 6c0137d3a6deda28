"""Runs a learner's compiled update, and changes to one that guards against filler once a loss needs that."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from flowrl.batch import Batch
from flowrl.learning.devices import CompiledUpdate
from flowrl.learning.updates.minibatches import Layout
from flowrl.learning.updates.objective import Objective
from flowrl.learning.updates.update import Report, TargetRule, TrainState
from flowrl.policies.model import Params


class GuardedUpdate:
    """Most losses are finite in filler, and never pay for `masked_gradient`. Policies of one kind share the choice.

    Attributes:
        compiled: The update that is in use.
    """

    def __init__(self, objective: Objective, target_rule: TargetRule | None, devices: Sequence[jax.Device]) -> None:
        self.compiled = self._plain = CompiledUpdate(objective, target_rule, devices)
        guarding = dataclasses.replace(objective, guards_filler=True)
        self._guarding = functools.cache(lambda: CompiledUpdate(guarding, target_rule, devices))

    def train(
        self, state: TrainState, scales: Params, batch: Batch, order: NDArray[np.int32] | None, layout: Layout
    ) -> tuple[TrainState, Report]:
        """As `CompiledUpdate.train`. A batch whose filler may have spoiled a gradient is trained on again.

        An accelerator has overwritten the state by then, so that batch's finite updates are made twice.
        """
        after, report = self.compiled.train(state, scales, batch, order, layout)
        if layout.dense or self.compiled is not self._plain or _is_finite(report):
            return after, report
        if self.compiled.in_place:
            means = zip(report.names, np.asarray(report.numbers)[2:], strict=True)
            if not all(np.isfinite(mean) for (_, name), mean in means if name == "loss"):
                return after, report  # The fault is in a valid row.
            state = after
        again, second = self._guarding().train(state, scales, batch, order, layout)
        if _is_finite(second):
            self.compiled = self._guarding()
        if self.compiled.in_place:
            second = dataclasses.replace(second, numbers=second.numbers.at[0].add(np.asarray(report.numbers)[0]))
        return again, second


def _is_finite(report: Report) -> bool:
    return bool(np.asarray(report.numbers)[1])
