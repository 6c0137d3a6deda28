import gc
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flowrl import Batch, NStepReturns, ReplayBuffer, StoreToReplay
from flowrl.batch import Origin
from flowrl.ops.off_policy.sequences import Sequences
from flowrl.replay.frames import planes_of
from flowrl.replay.shard import ShardSpec
from flowrl.runs.saving.state import decode, encode
from flowrl.trees import named_leaves
from tests.replay.saved import load_rows, saved_rows


def stacked(count, length, *, side=84, axis=0, worker=0):
    """Fragments of one env whose frames all differ, stacked by 4. The reward is the row's number."""
    rng = np.random.default_rng(worker)
    frames = rng.integers(256, size=(4, side, side), dtype=np.uint8)
    for start in range(0, count * length, length):
        frames = np.concatenate([frames[-4:], rng.integers(256, size=(length, side, side), dtype=np.uint8)])
        obs = np.stack([frames[age : age + length + 1] for age in range(4)], axis=axis + (axis == 0))
        reward = start + np.arange(length, dtype=np.float32)[:, None]
        yield Batch(obs=obs[:, None], reward=reward, origins=[Origin(worker, 0, range(1), start, 0)])


def make_shard(capacity, sequence_length=None):
    return ShardSpec(capacity=capacity, alpha=1, beta=1, seed=0, sequence_length=sequence_length)(0, 0)


def assert_holds_the_observations(sample, fragments):
    """Checks every bit, for fragments of one env whose rewards number their rows."""
    rows = sample.reward[0].astype(int) + np.arange(sample.length + 1)[:, None]
    parts = [dict(named_leaves(fragment.obs)) for fragment in fragments]
    for path, leaf in named_leaves(sample.obs):
        expected = np.concatenate([*(part[path][:-1, 0] for part in parts), parts[-1][path][-1]])[rows]
        assert (leaf.dtype, leaf.shape) == (expected.dtype, expected.shape)
        assert leaf.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((4, 84, 84), (4, 7056, False)),
        ((84, 84, 4), (4, 7056, True)),
        ((4, 84, 84, 3), (4, 21168, False)),
        ((84, 84, 3, 4), (4, 21168, True)),
        ((84, 84), (1, 7056, False)),
        ((10, 10, 4), None),
        ((5000,), None),
    ],
)
def test_images_are_split_along_their_stack(shape, expected):
    assert planes_of(shape, np.dtype(np.uint8)) == expected


@pytest.mark.parametrize("sequence_length", [None, 4])
def test_any_data_comes_back_bit_for_bit_as_the_ring_wraps(sequence_length):
    rng = np.random.default_rng(0)
    # A few planes, in any order, come and go. They differ only in bits that comparing numbers would miss.
    planes = np.zeros((9, 16, 16), np.float32)
    planes[1:, -1, -1] = [-0.0, np.nan, -np.nan, 1, 2, 3, 4, 5]
    obs = {
        "first": planes[rng.integers(9, size=(81, 1, 2))],
        "rest": (np.moveaxis(planes[rng.integers(9, size=(81, 1, 3))], 2, -1), rng.random((81, 1, 5))),
        "noise": rng.integers(2, size=(81, 1, 32, 32, 2)).astype(bool),
    }
    shard, fragments = make_shard(9, sequence_length), []
    for start in range(0, 80, 4):
        rows = slice(start, start + 5)
        part = {"first": obs["first"][rows], "rest": tuple(x[rows] for x in obs["rest"]), "noise": obs["noise"][rows]}
        origin = Origin(0, 0, range(1), start, 0)
        fragments.append(Batch(obs=part, reward=start + np.arange(4)[:, None], origins=[origin]))
        shard.add(fragments[-1])
        assert_holds_the_observations(shard.sample(16), fragments)


@pytest.mark.parametrize(
    ("length", "sequence_length", "operator", "axis"),
    [
        (32, None, NStepReturns(3, 0.99), 0),
        (32, None, NStepReturns(3, 0.99), -1),
        (40, 40, NStepReturns(5, 0.99) | Sequences(burn_in=20), 0),
    ],
    ids=["apex", "channels-last", "r2d2"],
)
def test_an_atari_step_takes_under_8000_bytes_on_two_shards(length, sequence_length, operator, axis):
    fragments = stacked(40, length, axis=axis)
    if sequence_length:
        fragments = (batch.replace(state=np.zeros((length, 1, 2, 512), np.float32)) for batch in fragments)
    options = {"sequence_length": sequence_length, "priority_alpha": 0.6, "num_shards": 2, "executor": "inline"}
    with ReplayBuffer(2 * 18 * length, **options) as replay:
        list((operator | StoreToReplay(replay))(fragments))
        assert min(rows := replay.call_all("rows")) >= 16 * length
        assert 84 * 84 < replay.nbytes() / sum(rows) < 8000


@pytest.mark.parametrize("sequence_length", [None, 20])
def test_nbytes_is_what_is_allocated_and_stays_flat_once_the_ring_wraps(sequence_length):
    fragments, allocated = list(stacked(60, 20)), []
    make_shard(400, sequence_length).add(fragments[0])  # NumPy imports some of its parts on first use.
    gc.collect()
    tracemalloc.start()
    try:
        shard = make_shard(400, sequence_length)
        for fragment in fragments:
            shard.add(fragment)
            allocated.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert shard.nbytes() == pytest.approx(allocated[-1], rel=0.01)
    assert max(allocated[50:]) < 1.01 * max(allocated[21:31])


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("sequence_length", [None, 4])
def test_a_checkpoint_holds_each_frame_once_and_loads_on_any_number_of_shards(sequence_length, axis):
    fragments = list(stacked(32, 4, side=32, axis=axis))
    options = {"sequence_length": sequence_length, "priority_alpha": 1, "executor": "inline"}
    with ReplayBuffer(600, num_shards=2, **options) as replay:
        list(StoreToReplay(replay)(fragments))
        arrays = []
        saved = decode(encode(replay.get_state(), arrays), arrays)
    assert [len(dump["rows"]["stacks"]["obs"]["planes"]) for dump in saved["shards"]] == [64 + 4] * 2
    assert sum(array.nbytes for array in arrays) < 1.15 * 128 * 32 * 32
    for count, capacity, first_row in ((1, 600, 0), (2, 600, 0), (3, 600, 0), (1, 13, 116)):
        with ReplayBuffer(capacity, num_shards=count, **options) as replay:
            replay.set_state(saved)
            samples = replay.call_all("sample", 256)
            for sample in samples:
                assert_holds_the_observations(sample, fragments)
            assert_array_equal(np.unique([sample.reward for sample in samples]), np.arange(first_row, 128))


def test_images_that_were_saved_whole_still_load():
    (fragment,) = stacked(1, 4, side=32)
    shard, restored = make_shard(10), make_shard(10)
    shard.add(fragment)
    rows = saved_rows(shard)
    del rows["stacks"]
    rows["frames"]["obs"] = fragment.obs[:, 0]
    assert load_rows(restored, rows) == 4
    assert_holds_the_observations(restored.sample(8), [fragment])


def test_shards_take_turns_by_the_fragment_unless_there_are_frames_to_share():
    for side, expected in ((4, [8, 8]), (32, [16, 0])):
        with ReplayBuffer(1000, num_shards=2, executor="inline") as replay:
            list(StoreToReplay(replay)(stacked(4, 4, side=side)))
            assert replay.stored_rows == expected
