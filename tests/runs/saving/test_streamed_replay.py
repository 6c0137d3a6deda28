"""Replay goes to a checkpoint and back a block at a time."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import flowrl
from flowrl.replay import streamed
from flowrl.replay.streamed import StreamedArray, map_streamed
from flowrl.runs.saving.arrays import open_arrays, write_arrays
from flowrl.runs.saving.state import decode, encode
from flowrl.trees import named_leaves

SHAPES = {"vectors": ((256,), np.float32), "frames": ((1, 32, 32), np.uint8)}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streamed, "BLOCK_BYTES", 2**16)


def fill(replay, kind, fragments, policies=("policy",)):
    """Each row's observation begins with its reward, which is unique, and its successor's with the next."""
    shape, dtype = SHAPES[kind]
    for number in range(fragments):
        ids = np.arange(17 * number, 17 * (number + 1), dtype=np.int32)
        obs = np.zeros((17, 1, *shape), dtype)
        obs.reshape(17, -1).view(np.int32)[:, 0] = ids
        for policy in policies:
            batch = flowrl.Batch(obs=obs, reward=ids[:-1, None], priority=ids[:-1, None] + 1, policy=policy)
            replay.call(number % replay.count, "add", batch).result()


def rewards(replay):
    """Those of all stored rows, after a check of each shard's samples."""
    for sample in replay.call_all("sample", 64):
        ids = sample.obs.reshape(*sample.obs.shape[:2], -1).view(np.int32)[..., 0]
        np.testing.assert_array_equal([ids[:-1], ids[1:]], [sample.reward, sample.reward + 1])
    dumps = [dump["rows"] for dump in replay.get_state()["shards"]]
    return sorted(np.concatenate([rows["fields"]["reward"][rows["valid"]] for rows in dumps]).tolist())


@contextlib.contextmanager
def through_disk(replay, folder):
    arrays = []
    with replay.streamed_state() as state:
        encoded = encode(state, arrays)
        write_arrays(folder / "arrays", arrays)
    large = {index for index, array in enumerate(arrays) if isinstance(array, StreamedArray)}
    assert large
    with open_arrays(folder / "arrays", len(arrays), large) as opened:
        yield decode(encoded, opened)


def buffer(capacity, shards, length=None):
    return flowrl.ReplayBuffer(capacity, num_shards=shards, sequence_length=length, priority_alpha=1, executor="inline")


@pytest.mark.parametrize("length", [None, 16], ids=["transitions", "sequences"])
@pytest.mark.parametrize("kind", SHAPES)
def test_every_row_comes_back_on_any_number_of_shards(tmp_path, kind, length):
    with buffer(600, 2, length) as replay:
        fill(replay, kind, 50)
        expected = rewards(replay)
        with through_disk(replay, tmp_path) as saved:
            for shards, capacity in ((2, 600), (1, 600), (3, 900), (2, 300)):
                with buffer(capacity, shards, length) as restored:
                    restored.set_state(saved)
                    kept = rewards(restored)
                    assert kept == expected if capacity >= 600 else set(kept) < set(expected[250:])
                    assert len(kept) == sum(restored.stored_rows) > 250


@pytest.mark.parametrize("length", [None, 16], ids=["transitions", "sequences"])
@pytest.mark.parametrize("kind", SHAPES)
def test_neither_saving_nor_loading_makes_a_second_copy(kind, length):
    with buffer(2000, 2, length) as replay, buffer(2000, 1, length) as restored:
        fill(replay, kind, 120, policies=("a", "b"))
        tracemalloc.start()
        try:
            with replay.streamed_state() as state:
                restored.set_state(state)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert restored.nbytes() > 4e6
        assert peak < 1.25 * restored.nbytes()


def test_rows_that_arrive_during_a_save_change_nothing_in_it_and_are_not_lost():
    with buffer(200, 1) as replay:
        fill(replay, "vectors", 12)
        before = replay.get_state()
        with replay.streamed_state() as state:
            replay.call(0, "add", flowrl.Batch(obs=np.ones((2, 1, 256), np.float32), reward=[[-1]], priority=[[0]]))
            during = map_streamed(StreamedArray.whole, state)
        np.testing.assert_equal(dict(named_leaves(during)), dict(named_leaves(before)))
        assert -1 in replay.get_state()["shards"][0]["rows"]["fields"]["reward"]


@pytest.mark.parametrize("dtype", [bool, np.uint64, np.float16, np.complex64])
def test_orbax_alone_reads_what_was_streamed(tmp_path, dtype):
    array = (np.arange(70_000) % 7).astype(dtype)
    write_arrays(tmp_path / "arrays", [StreamedArray(array.shape, array.dtype, lambda start, stop: array[start:stop])])
    with open_arrays(tmp_path / "arrays", 1, streamed=()) as (read,):
        np.testing.assert_array_equal(read, array, strict=True)
