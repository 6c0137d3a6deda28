"""Runs a learner's compiled update, and changes to one that guards against filler once a loss needs that."""

from __future__ import annotations

import dataclasses
import functools

import jax
import numpy as np

from flowrl.batch import Batch
from flowrl.device_batch import DeviceBatch
from flowrl.learning.devices import Devices, Train
from flowrl.learning.updates.minibatches import Fields, Layout, Order
from flowrl.learning.updates.objective import Objective
from flowrl.learning.updates.update import Report, TargetRule, TrainState, Update
from flowrl.policies.weights import Params


class CompiledUpdate:
    """An objective's updates on some devices. Policies of one kind share it.

    Most losses are finite in filler, and never pay for `masked_gradient`.

    Attributes:
        devices: Those that it was given, or from the first batch on, those that suit that batch.
        apply: `Update.apply_gradients`, compiled.
    """

    def __init__(self, objective: Objective, target_rule: TargetRule | None, devices: Devices) -> None:
        self.devices, self.target_rule = devices, target_rule
        self.apply = jax.jit(Update(objective, target_rule, devices).apply_gradients)
        self._objective = objective
        self._train: Train | None = None
        self._guards_filler = False

    def train(
        self, state: TrainState, scales: Params, batch: Batch, order: Order | None, layout: Layout
    ) -> tuple[TrainState, Report]:
        """Starts all of a batch's updates. A batch whose filler may have spoiled a gradient is trained on again.

        An accelerator has overwritten the state by then, so that batch's finite updates are made twice.
        """
        if self._train is None:
            self.devices = self.devices.suited_to(self._objective, layout)
            self._train = self.devices.compile(self._objective, self.target_rule)
        fields = self._fields(batch)
        after, report = self._train(state, scales, fields, order, layout)
        if layout.dense or self._guards_filler or _is_finite(report):
            return after, report
        made, _, *means = np.asarray(report.numbers)
        if self.devices.in_place:
            losses = [mean for (_, name), mean in zip(report.names, means, strict=True) if name == "loss"]
            if not np.isfinite(losses).all():
                return after, report  # The fault is in a valid row.
            state = after
        again, second = self._guarding(state, scales, fields, order, layout)
        if _is_finite(second):
            self._train, self._guards_filler = self._guarding, True
        if self.devices.in_place:
            second.numbers = second.numbers.at[0].add(made)
        return again, second

    def _fields(self, batch: Batch) -> Fields:
        """Arrays that were made on these devices stay there."""
        devices = self.devices
        if not isinstance(batch, DeviceBatch) or batch.device_set != set(devices.members):
            return devices.fields(batch)
        arranged = devices.arrange(Batch.unchecked(batch.device_arrays))
        return arranged if len(devices.members) == 1 else jax.device_put(arranged, devices.sharding(split=True))

    @functools.cached_property
    def _guarding(self) -> Train:
        return self.devices.compile(dataclasses.replace(self._objective, guards_filler=True), self.target_rule)


def _is_finite(report: Report) -> bool:
    return bool(np.asarray(report.numbers)[1])
