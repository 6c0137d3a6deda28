"""How one update is spread over devices, and which devices this machine has."""

from __future__ import annotations

import abc
import functools
import logging
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np

from flowrl.batch import Batch
from flowrl.device_batch import DeviceBatch
from flowrl.errors import ConfigError
from flowrl.learning.updates.minibatches import Fields, Layout, Order
from flowrl.learning.updates.objective import Objective
from flowrl.learning.updates.update import Report, TargetRule, TrainState
from flowrl.policies import backend
from flowrl.policies.weights import Params

logger = logging.getLogger("flowrl")

Train: TypeAlias = Callable[[TrainState, Params, Fields, Order | None, Layout], tuple[TrainState, Report]]
"""`train(state, scales, fields, order, layout)` starts all of a batch's updates. `order` has a leading device axis."""


class Devices(abc.ABC):
    """Some devices, and the way in which they share each minibatch. Results do not depend on how many there are.

    The state has no device axis: each device keeps a copy. `total` and `gather` are called from compiled code.

    Attributes:
        members: The devices.
        shares: Into how many parts a minibatch is cut before the compiled call.
        axis_name: Under which compiled code reaches the other devices, or None if there are none.
        in_place: Whether training uses up the state that it is given. That spares an accelerator a second copy. On a
            CPU it gains nothing, and snapshots of the weights share the state's memory.
    """

    axis_name: str | None = None

    def __init__(self, members: Sequence[jax.Device]) -> None:
        self.members = list(members)
        self.shares = len(self.members)
        self.in_place = is_accelerator(members[0])

    def suited_to(self, objective: Objective, layout: Layout) -> Devices:
        """Itself, or devices that are quicker for updates of this size."""
        return self

    @abc.abstractmethod
    def compile(self, objective: Objective, target_rule: TargetRule | None) -> Train:
        """The function that trains on `self.fields(batch)`."""

    @abc.abstractmethod
    def sharding(self, *, split: bool) -> jax.Device | jax.sharding.Sharding:
        """Where arrays go: `split` along their first axis, or else whole to each device."""

    @abc.abstractmethod
    def arrange(self, batch: Batch) -> Fields:
        """A batch's fields on the host, in the shapes that the compiled function takes."""

    @abc.abstractmethod
    def total(self, value: jax.Array) -> jax.Array:
        """The sum of all devices' values."""

    @abc.abstractmethod
    def gather(self, share: jax.Array, columns: int) -> jax.Array:
        """Joins the devices' columns, without the padding that evened them out."""

    def spread(self, batch: Batch) -> Batch:
        """Tells the compiler how to share out a batch that has not been cut beforehand."""
        return batch

    def place(self, state: TrainState) -> TrainState:
        """Copies a state to where an update leaves one, so that the second call is not compiled anew."""
        placed: TrainState = jax.device_put(jax.tree.map(np.array, state), self.sharding(split=False))
        return placed

    def to_host(self, arrays: Params) -> Params:
        """Read-only NumPy arrays that no later update changes."""
        if not self.in_place:
            return {name: np.asarray(array) for name, array in arrays.items()}
        copies: Params = jax.device_get(dict(arrays))  # It starts every transfer before it waits for one.
        return copies

    def transfer(self, batch: Batch) -> Batch:
        """The batch, with complete copies of its fields on these devices."""
        if isinstance(batch, DeviceBatch) and batch.device_set == set(self.members):
            return batch
        copies = jax.block_until_ready(jax.device_put(self.fields(batch), self.sharding(split=True)))
        return _Transferred.of(batch, self.members, copies)

    def fields(self, batch: Batch) -> Fields:
        """What `arrange` gives, or the copies of that if the batch has been transferred here."""
        copies = batch.copies_on(self.members) if isinstance(batch, _Transferred) else None
        return self.arrange(batch) if copies is None else copies


class _Transferred(Batch):
    """A batch that also has its fields on some devices. A changed or pickled copy is an ordinary batch again."""

    __slots__ = ("_copies", "_members")

    @classmethod
    def of(cls, batch: Batch, members: list[jax.Device], copies: Fields) -> Batch:
        transferred = cls.unchecked(dict(batch.fields), batch.policy, batch.origins, batch.blocks, batch.env_steps)
        object.__setattr__(transferred, "_copies", copies)
        object.__setattr__(transferred, "_members", members)
        return transferred

    def copies_on(self, members: list[jax.Device]) -> Fields | None:
        return self._copies if self._members == members else None


def find_devices(count: int | None) -> list[jax.Device]:
    """The first `count` of this machine's GPUs, or its CPU devices if it has none. All of them by default."""
    try:
        found = jax.local_devices()
    except RuntimeError as error:
        raise ConfigError(f"JAX could not start: {error}") from error
    given = backend.GIVEN_PLATFORMS
    if given != backend.with_cpu(given) == jax.config.values["jax_platforms"] and found[0] == backend.cpu_device():
        _warn_of_missing_platform(given)
    if count is not None and count > len(found):
        raise ConfigError(
            f"num_devices is {count}, but JAX finds {len(found)} ({found[0].platform}); lower it, "
            "or install JAX's GPU build"
        )
    return list(found[:count])


@functools.cache
def _warn_of_missing_platform(platforms: str) -> None:
    logger.warning("JAX_PLATFORMS is %s, but JAX finds no such device, so the learner trains on the CPU", platforms)


def is_accelerator(device: jax.Device) -> bool:
    return bool(device.platform != "cpu")


def finds_accelerator() -> bool:
    return is_accelerator(find_devices(None)[0])
