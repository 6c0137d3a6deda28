"""A batch that was made on an accelerator, and stays there until something reads it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from flowrl.batch import Batch, Origin
from flowrl.trees import Tree, map_leaves


class DeviceBatch(Batch):
    """To a stage it is an ordinary batch: a field is copied to the host when it is first read, as NumPy arrays.

    Attributes:
        device_arrays: All its fields, for compiled code.
    """

    __slots__ = ("_unread", "device_arrays")

    device_arrays: dict[str, Tree]
    _unread: set[str]

    @classmethod
    def of(
        cls, arrays: dict[str, Tree], read: Mapping[str, Tree], policy: str, origins: tuple[Origin, ...], steps: int
    ) -> DeviceBatch:
        """`read` has the fields that are on the host as well, and `valid` is among them."""
        batch = cls.unchecked(dict(read), policy, origins, 1, steps)
        batch._add_unread(arrays)
        return batch

    @property
    def device_set(self) -> set[jax.Device]:
        """Those that hold its columns."""
        return set(self.device_arrays["valid"].devices())

    @property
    def fields(self) -> Mapping[str, Tree]:
        self._read(*self._unread)
        return super().fields

    def replace(self, **fields: Tree) -> Batch:
        changed = Batch.unchecked(self._on_host()).replace(**fields).fields
        new = {name: changed[name] for name in fields if name in changed}
        # A learner checks on the host whether wider values fit, and no other kind goes to a device.
        if not all(leaf.dtype.kind in "biuf" and leaf.itemsize <= 4 for leaf in jax.tree.leaves(new)):
            return Batch.unchecked(dict(self.fields), self.policy, self.origins, 1, self.env_steps).replace(**fields)
        arrays = {name: tree for name, tree in self.device_arrays.items() if name not in fields}
        arrays |= jax.device_put(new, self.device_arrays["valid"].sharding)
        return DeviceBatch.of(arrays, changed, self.policy, self.origins, self.env_steps)

    def __getitem__(self, name: str) -> Tree:
        self._read(name)
        return super().__getitem__(name)

    def __getattr__(self, name: str) -> Tree:
        if not name.startswith("_"):
            self._read(name)
        return super().__getattr__(name)

    def __reduce__(self) -> tuple[object, ...]:
        self._read(*self._unread)
        return super().__reduce__()

    def _joined(self, batches: Sequence[Batch], origins: tuple[Origin, ...], blocks: int, steps: int) -> Batch:
        resident = [
            batch for batch in batches if isinstance(batch, DeviceBatch) and batch.device_set == self.device_set
        ]
        forms = {tuple(len(leaf) for leaf in jax.tree.leaves(batch.device_arrays)) for batch in resident}
        if len(resident) < len(batches) or len(forms) > 1:
            return super()._joined(batches, origins, blocks, steps)
        names = self._fields.keys() - set().union(*(batch._unread for batch in resident))
        read = Batch.concatenate([Batch.unchecked({name: batch[name] for name in names}) for batch in resident])
        return DeviceBatch.of(
            _side_by_side(*(one.device_arrays for one in resident)), read.fields, self.policy, origins, steps
        )

    def _add_unread(self, arrays: dict[str, Tree]) -> None:
        object.__setattr__(self, "device_arrays", arrays)
        object.__setattr__(self, "_unread", arrays.keys() - self._fields.keys())
        self._fields.update((name, tree) for name, tree in arrays.items() if name in self._unread)

    def _on_host(self) -> dict[str, Tree]:
        return {name: tree for name, tree in self._fields.items() if name not in self._unread}

    def _read(self, *names: str) -> None:
        if wanted := self._unread.intersection(names):
            copies = jax.device_get({name: self.device_arrays[name] for name in wanted})
            map_leaves(lambda leaf: leaf.setflags(write=False), copies)
            self._fields.update(copies)
            self._unread.difference_update(wanted)


@jax.jit
def _side_by_side(*fields: dict[str, Tree]) -> dict[str, Tree]:
    joined: dict[str, Tree] = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *fields)
    return joined
