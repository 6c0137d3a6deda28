"""Turns saved state into JSON and arrays, and back. It uses no pickle, and imports nothing that data names."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from flowrl.batch import Batch, Origin
from flowrl.errors import FlowrlError
from flowrl.learning.gradients import Gradients
from flowrl.learning.group.rows import ReferencedBatch
from flowrl.ops.results import Evaluation, TrainResult
from flowrl.replay.streamed import StreamedArray
from flowrl.rollout.episodes import Episode
from flowrl.trees import Array, State

TAG = "$"

Stored: TypeAlias = Array | StreamedArray

_RECORDS: dict[str, type] = {
    "Episode": Episode,
    "Evaluation": Evaluation,
    "Gradients": Gradients,
    "Origin": Origin,
    "TrainResult": TrainResult,
}
"""flowrl's own items, which operators may hold, by the names under which they are stored.

Only their names and their fields' names are stored. So a class may move, and gain a field with a default.
"""
_RECORD_NAMES = {kind: name for name, kind in _RECORDS.items()}


class UnstorableError(FlowrlError, TypeError):
    """A state holds something that a checkpoint cannot."""


def check_storable(state: object, path: str = "state") -> None:
    """Raises `UnstorableError`, naming the part, unless a checkpoint can hold this state."""
    encode(state, [], path)


def encode(value: State, arrays: list[Stored], path: str = "state") -> State:
    """Returns JSON data for `value`, and appends its arrays to `arrays`."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {TAG: "float", "value": str(value)}
    if kind is list or kind is tuple:
        parts = [encode(part, arrays, f"{path}[{index}]") for index, part in enumerate(value)]
        return parts if kind is list else {TAG: "tuple", "value": parts}
    if kind is range:
        return {TAG: "range", "value": [value.start, value.stop, value.step]}
    if isinstance(value, Mapping):
        if all(type(key) is str for key in value) and TAG not in value:
            return {key: encode(part, arrays, f"{path}[{key!r}]") for key, part in value.items()}
        return {TAG: "dict", "value": encode([list(pair) for pair in value.items()], arrays, path)}
    if kind is Batch or kind is ReferencedBatch:
        parts = [value.fields, value.policy, value.origins, value.blocks, value.env_steps]
        return {TAG: "Batch", "value": encode(parts, arrays, path)}
    if kind in _RECORD_NAMES:
        names = [one.name for one in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else value._fields
        return {TAG: _RECORD_NAMES[kind], "value": encode({name: getattr(value, name) for name in names}, arrays, path)}
    if kind is StreamedArray and value.dtype.kind not in "OSUMm":
        arrays.append(value)
        return {TAG: "array", "value": len(arrays) - 1}
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind not in "OSUMm":
        if isinstance(value, np.generic) or array.size == 0:  # Orbax refuses empty arrays.
            return {
                TAG: "numbers",
                "value": encode(array.tolist(), arrays, path),
                "dtype": array.dtype.name,
                "shape": list(array.shape),
            }
        arrays.append(array)
        return {TAG: "array", "value": len(arrays) - 1}
    what = f"an array of {value.dtype}" if kind is StreamedArray else f"a {kind.__name__}"
    raise UnstorableError(
        f"{path} is {what}, which a checkpoint cannot hold; "
        "get_state() must return numbers, text, arrays and batches, in dicts, lists and tuples"
    )


def decode(data: object, arrays: Sequence[Stored]) -> State:
    """The inverse of `encode`."""
    if isinstance(data, list):
        return [decode(part, arrays) for part in data]
    if not isinstance(data, dict):
        return data
    if TAG not in data:
        return {key: decode(part, arrays) for key, part in data.items()}
    tag, value = data[TAG], decode(data["value"], arrays)
    match tag:
        case "array":
            return arrays[value]
        case "numbers":
            return np.array(value, data["dtype"]).reshape(data["shape"])[()]
        case "float":
            return float(value)
        case "tuple":
            return tuple(value)
        case "dict":
            return dict(value)
        case "range":
            return range(*value)
        case "Batch":
            return Batch.unchecked(*value)
    return _RECORDS[tag](**value)
