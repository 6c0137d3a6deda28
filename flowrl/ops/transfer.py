"""The stage that copies batches to a learner's devices ahead of their update."""

from __future__ import annotations

from collections.abc import Iterator

from flowrl.batch import Batch
from flowrl.dataflow.context import Context
from flowrl.dataflow.operator import Operator
from flowrl.errors import check_count
from flowrl.ops.results import expect


class TransferToDevice(Operator[Batch, Batch]):
    """Copies each batch to the learner's devices ahead of its update, and yields the batch with those copies.

    Wire it as `TransferToDevice() | Prefetch() | TrainOneStep(learner)`, so that the next batch is copied while the
    learner trains on the current one. The batch's fields still read as NumPy arrays. If a later stage changes the
    batch, the learner has to copy it again.

    >>> from flowrl.testing import fake_batches
    >>> [batch.reward.shape for batch in TransferToDevice(num_devices=1)(fake_batches(1))]
    [(4, 2)]

    Args:
        num_devices: The number of devices that the learner uses. By default, all local devices.

    Raises:
        ConfigError: `num_devices` is not a whole number of at least 1.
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
