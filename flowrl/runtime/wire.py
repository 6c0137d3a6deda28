"""A quick way to pickle the small messages that make up most of a run's calls.

Ray's serializer is built for any object and for large arrays, and for a fragment of a few kilobytes it costs more than
the call. Plain bytes pass it untouched. So a value that holds only plain data, small arrays and flowrl's own types is
pickled here. Anything else is left to Ray, which shares large arrays, counts references and sends users' classes.
"""

from __future__ import annotations

import io
import pickle
import types
from typing import Any, TypeAlias

import numpy as np

MAX_INLINE_BYTES = 90_000
"""Ray puts a value of over 100 KB into its object store, from where arrays are read with no copy."""

Message: TypeAlias = bytes | tuple[object]
"""A pickle, or a value for Ray to serialize."""

_ON_EVERY_NODE = {"builtins", "collections", "copyreg", "flowrl", "numpy"}
_GO_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType)


class _Pickler(pickle.Pickler):
    array_bytes = 0

    def reducer_override(self, value: object) -> Any:
        if type(value) is np.ndarray and value.dtype.kind in "biuf":
            self.array_bytes += value.nbytes
            if self.array_bytes > MAX_INLINE_BYTES:
                raise pickle.PicklingError("its arrays are large")
            data = value.tobytes()
            return np.ndarray, (value.shape, value.dtype.str, bytearray(data) if value.flags.writeable else data)
        module = (value if isinstance(value, _GO_BY_NAME) else type(value)).__module__
        if isinstance(value, np.ndarray) or module.partition(".")[0] not in _ON_EVERY_NODE:
            raise pickle.PicklingError("it is not plain data")
        return NotImplemented


def pack(value: object) -> Message:
    """What to hand to Ray for this value."""
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception:  # Ray can pickle more, and says what is wrong with the rest.
        return (value,)
    return file.getvalue()


def unpack(message: Message) -> Any:
    """The value that was packed."""
    return pickle.loads(message) if isinstance(message, bytes) else message[0]
