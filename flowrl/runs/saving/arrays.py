"""A checkpoint's arrays, in Orbax's format. Large ones are written and read a block at a time."""

from __future__ import annotations

import contextlib
import logging
import pathlib
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flowrl.replay.streamed import StreamedArray, block_rows, blocks, bytes_per_row
from flowrl.runs.saving.state import Stored
from flowrl.trees import Array

if TYPE_CHECKING:
    import tensorstore

CHUNKS_PER_BLOCK = 8
"""A read unpacks whole chunks, so they are smaller than the blocks that are written."""

_PLAIN_PATH = re.compile(r"(?!.*__lock)[\w./+-]+", re.ASCII)


def write_arrays(folder: pathlib.Path, arrays: Sequence[Stored]) -> None:
    """Writes them under the keys "0", "1" and so on."""
    with _plain_path(folder) as path:
        # Orbax makes two more copies of what it is given. So it gets a stand-in for each streamed array,
        # which TensorStore, the library beneath it, then replaces.
        given = [np.zeros(1) if isinstance(array, StreamedArray) else array for array in arrays]
        with _orbax() as orbax:
            orbax.save(path, {str(index): array for index, array in enumerate(given)})
        for index, array in enumerate(arrays):
            if isinstance(array, StreamedArray):
                _write_streamed(path, index, array)
        for marker in path.glob("commit_success.txt"):
            marker.write_bytes(b"")  # It names the run's path, and users hand checkpoints to others.


@contextlib.contextmanager
def open_arrays(folder: pathlib.Path, count: int, streamed: Collection[int]) -> Iterator[list[Stored]]:
    """All `count` arrays. Those with the indices `streamed` stay on the disk, and can be read inside the block."""
    with _plain_path(folder) as path:
        restored = _read_whole(path, [str(index) for index in range(count) if index not in streamed])
        yield [_open_streamed(path, index) if index in streamed else restored.pop(str(index)) for index in range(count)]


def _read_whole(path: pathlib.Path, keys: Sequence[str]) -> dict[str, Array]:
    if not keys:
        return {}
    with _orbax() as orbax:
        from orbax.checkpoint import RestoreArgs, args

        as_numpy = dict.fromkeys(keys, RestoreArgs(restore_type=np.ndarray))
        wanted = args.PyTreeRestore(dict.fromkeys(keys, 0), restore_args=as_numpy, partial_restore=True)
        restored = dict(orbax.restore(path, args=wanted))
    if missing := [key for key in keys if type(restored[key]) is int]:  # It hands the stand-in back.
        raise ValueError(f"there is no array {missing[0]}")
    return restored


def _write_streamed(path: pathlib.Path, index: int, array: StreamedArray) -> None:
    import tensorstore

    chunk_rows = max(1, block_rows(bytes_per_row(array)) // CHUNKS_PER_BLOCK)
    store = tensorstore.open(
        {**_spec(path, index), "metadata": {"compressor": {"id": "zstd", "level": 1}}},
        create=True,
        delete_existing=True,
        dtype=array.dtype,
        shape=array.shape,
        chunk_layout=tensorstore.ChunkLayout(chunk_shape=(min(chunk_rows, len(array)), *array.shape[1:])),
    ).result()
    for block in blocks(0, len(array), bytes_per_row(array), multiple=chunk_rows):
        with tensorstore.Transaction(atomic=True) as transaction:  # One file for the block, not one for each chunk.
            store.with_transaction(transaction)[block].write(array[block]).result()


def _open_streamed(path: pathlib.Path, index: int) -> StreamedArray:
    import tensorstore

    store: tensorstore.TensorStore = tensorstore.open(_spec(path, index), read=True).result()
    return StreamedArray(store.shape, store.dtype.numpy_dtype, lambda start, stop: store[start:stop].read().result())


def _spec(path: pathlib.Path, index: int) -> dict[str, object]:
    """Where Orbax keeps an array."""
    kvstore = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}, "path": f"{index}/"}
    return {"driver": "zarr", "kvstore": kvstore, "context": {"file_io_sync": False}}  # The checkpoint syncs last.


@contextlib.contextmanager
def _plain_path(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """The folder under a path without special characters, since Orbax takes parts of one for a pattern or a URL."""
    folder = folder.parent.resolve() / folder.name
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    # Schedulers put a job's name into TMPDIR, with the brackets of an array job.
    with tempfile.TemporaryDirectory(dir=None if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else "/tmp") as temporary:
        link = pathlib.Path(temporary, "checkpoint")
        link.symlink_to(folder.parent)
        yield link / folder.name


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    configured = bool(logging.root.handlers)
    # It takes a second to load, which only runs that save should pay.
    import orbax.checkpoint  # type: ignore[import-untyped,unused-ignore]

    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # It also logs, at length, the errors that it raises.
    try:
        handler = orbax.checkpoint.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False)  # As `_spec` expects.
        with orbax.checkpoint.Checkpointer(handler) as checkpointer:
            yield checkpointer
    finally:
        logger.setLevel(level)
        if not configured:  # absl calls basicConfig, which would print warnings twice and make the user's call idle.
            logging.root.handlers.clear()
