"""The keys of each step's info that become fields of the batch. Every sampler lays them out through this."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from flowrl.batch import Batch
from flowrl.envs.notices import EnvContractError
from flowrl.errors import ConfigError, quoted
from flowrl.trees import Array, Tree

HAS_INFO = "has_info"
"""The batch's field that says, for each key, which rows' steps had it."""

MAX_ENTRIES = 2**20
"""How many numbers one step's fields may have in all."""

_OF_WORKERS = ("obs", "action", "action_mask", "reward", "terminated", "truncated", "is_first", "valid")
_OF_POLICIES = ("log_prob", "noise_key")
_OF_OPERATORS = ("state", "stepped", "steps", "discount", "one_step", "value", "advantage", "value_target")
_OF_REPLAY = ("priority", "replay_id", "importance_weight", "from_dataset")
_TAKEN = frozenset([HAS_INFO, *_OF_WORKERS, *_OF_POLICIES, *_OF_OPERATORS, *_OF_REPLAY, *dir(Batch), *dir(type)])
_SIZES = re.compile(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8}){0,7}")


class InfoFields:
    """Keys, and the shapes of their values. It is false if there are none.

    While a sampler collects, a step's info is one packed vector: each key's entries, and then a 1 if the step had
    that key. So a vector of zeros is a step that had none, which is also what filler holds.

    Args:
        names: `"cost"` for a number, and `"position:3"` or `"grid:2x4"` for an array.

    Attributes:
        width: The length of a packed vector.
    """

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, slice] = {}
        self.width = 0
        for name in names if isinstance(names, Sequence) and not isinstance(names, str) else [names]:
            key, shape = _parse(name)
            if key in self.shapes:
                raise ConfigError(f"info_fields: {key!r} is given twice")
            self.shapes[key], self._places[key] = shape, slice(self.width, self.width + math.prod(shape))
            self.width += math.prod(shape) + 1
        if self.width - len(self.shapes) > MAX_ENTRIES:
            raise ConfigError(f"info_fields: a step's fields may have at most {MAX_ENTRIES:,} entries in all")

    def __bool__(self) -> bool:
        return bool(self.shapes)

    def write(self, packed: Array, key: str, value: object) -> None:
        """Puts values [..., *shape] into packed vectors [..., width]. Raises `EnvContractError` for others."""
        place, leading = self._places[key], packed.shape[:-1]
        try:
            values = np.asarray(value)
        except ValueError:  # A ragged list.
            values = np.empty(0, object)
        if values.dtype.kind not in "biuf":
            raise EnvContractError(f"info[{key!r}] must hold numbers to be among info_fields, but is {quoted(value)}")
        self._check_shape(key, values.shape, leading)
        packed[..., place], packed[..., place.stop] = values.reshape(*leading, -1), 1

    def unpack(self, packed: Array, dtype: type = np.float32, *, beside: Collection[str] = ()) -> dict[str, Tree]:
        """The fields of a batch, from its packed vectors [T, B, width]. `beside` names those that the policy adds."""
        if not self:
            return {}
        if both := self.shapes.keys() & beside:
            raise ConfigError(f"info_fields: the policy's exploration adds a field {min(both)!r} too; rename one")
        values: dict[str, Array] = {
            key: packed[..., place].astype(dtype).reshape(*packed.shape[:-1], *self.shapes[key])
            for key, place in self._places.items()
        }
        return {**values, HAS_INFO: {key: packed[..., place.stop] != 0 for key, place in self._places.items()}}

    def fields(self, values: Mapping[str, Tree], valid: Tree) -> dict[str, Tree]:
        """The fields of a batch, for envs that give a key in every step or in none. JAX can trace this.

        Args:
            values: The steps' infos, with arrays [T, B, ...]. Other keys than the chosen ones are ignored.
            valid: [T, B].
        """
        arrays, fields, given = valid.__array_namespace__(), {}, {}
        for key, shape in self.shapes.items():
            own = values[key] if key in values else arrays.zeros((*valid.shape, *shape))
            self._check_shape(key, own.shape, valid.shape)
            given[key] = valid & (key in values)
            rows = given[key].reshape(*valid.shape, *[1] * len(shape))
            fields[key] = arrays.where(rows, own.reshape(*valid.shape, *shape), 0).astype(np.float32)
        return {**fields, HAS_INFO: given} if self else {}

    def _check_shape(self, key: str, shape: tuple[int, ...], leading: tuple[int, ...]) -> None:
        """Axes of length 1 may be added or left out."""
        if shape[: len(leading)] != leading:
            raise EnvContractError(f"info[{key!r}] must have a value for each env, but has the shape {shape}")
        own, wanted = shape[len(leading) :], self.shapes[key]
        if own != wanted and [size for size in own if size != 1] != [size for size in wanted if size != 1]:
            name = f"{key}:{'x'.join(map(str, own))}" if own else key
            raise EnvContractError(
                f"info[{key!r}] has the shape {own}, but info_fields gives it {wanted}", f"name it there as {name}"
            )


def _parse(name: object) -> tuple[str, tuple[int, ...]]:
    key, colon, sizes = name.partition(":") if isinstance(name, str) else ("", "", "")
    if not key or (colon and not _SIZES.fullmatch(sizes)):
        raise ConfigError(f"info_fields: {quoted(name)} must be a key, or a key and a shape, as in cost or grid:2x4")
    if key in _TAKEN:
        raise ConfigError(f"info_fields: batches use the name {key!r} already; give the key another in a wrapper")
    return key, tuple(map(int, sizes.split("x"))) if colon else ()
