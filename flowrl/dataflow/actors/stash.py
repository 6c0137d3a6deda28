"""Values that wait in a file until someone on this machine needs them."""

from __future__ import annotations

import functools
import os
import pathlib
import pickle
import tempfile
import weakref

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.resource import Payload


class Filed(Shared):
    """A value in a private temporary file, which is deleted with this object."""

    def __init__(self, value: object) -> None:
        descriptor, name = tempfile.mkstemp(dir=_folder().name)
        self._path = pathlib.Path(name)
        weakref.finalize(self, self._path.unlink, missing_ok=True)  # At exit, the folder may have gone first.
        with os.fdopen(descriptor, "wb") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)

    def get(self) -> Payload:
        with self._path.open("rb") as file:
            return pickle.load(file)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="flowrl-stash-")
