"""Values that wait in a file until someone on this machine needs them."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import tempfile
import weakref

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.resource import Payload


class Filed(Shared):
    """A value in a private temporary file, which is deleted with this object."""

    def __init__(self, value: object) -> None:
        descriptor, self._path = tempfile.mkstemp(dir=_folder().name)
        weakref.finalize(self, _delete, self._path)
        with os.fdopen(descriptor, "wb") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)

    def get(self) -> Payload:
        with open(self._path, "rb") as file:
            return pickle.load(file)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="flowrl-stash-")


def _delete(path: str) -> None:
    with contextlib.suppress(OSError):  # At exit, the folder may have gone first.
        os.unlink(path)
