"""The stage that copies batches to a learner's devices ahead of their update."""

from __future__ import annotations

from collections.abc import Iterator

from flowrl.batch import Batch
from flowrl.dataflow.context import Context
from flowrl.dataflow.operator import Operator
from flowrl.errors import check_count
from flowrl.ops.results import expect


class TransferToDevice(Operator[Batch, Batch]):
    """Copies each batch to the learner's devices, and yields a batch that brings those copies along. Keeps nothing.

    Put it right before `Prefetch` and `TrainOneStep`: the next batch then moves while this one is trained on. Its
    fields still read as NumPy arrays. A later stage that changes the batch makes the learner copy it afresh.

    Args:
        num_devices: The learner's. By default, all.
    """

    driver_only = True
    keeps_length = True
    advice = "keep observations in their smallest dtype, such as uint8 for images"

    def __init__(self, *, num_devices: int | None = None) -> None:
        self.num_devices = None if num_devices is None else check_count("TransferToDevice", "num_devices", num_devices)

    def setup(self, context: Context) -> None:
        from flowrl.learning.local_devices import local_devices  # Only now, so that operators load without JAX.

        self._devices = local_devices(self.num_devices)

    def process(self, item: Batch) -> Iterator[Batch]:
        expect(item, Batch, "put it before the stage that trains")
        yield self._devices.transfer(item)
