"""What a stage put into a batch comes out of replay as it was, or is refused by name."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flowrl import Batch
from flowrl.batch import Origin
from flowrl.replay.rows import deal, pieces
from flowrl.replay.shard import ShardSpec
from tests.replay.saved import load_rows, saved_rows

KINDS = pytest.mark.parametrize("length", [None, 2], ids=["transitions", "sequences"])


def shard(length=None):
    return ShardSpec(capacity=100, alpha=0, beta=0, seed=0, sequence_length=length)(0, 0)


def fragment(number, **fields):
    """Two rows of two envs, which follow those of the fragment before. Each reward is unique."""
    obs = np.arange(4 * number, 4 * number + 6, dtype=np.float32).reshape(3, 2)
    origin = Origin(0, 0, range(2), 2 * number, 0)
    return Batch(**{"obs": obs, "reward": obs[:-1], **fields}, origins=[origin])


def by_fragment(sample, name):
    """The values that a sample's first rows have, for each fragment's number."""
    numbers = sample.reward[0] // 4
    return [np.unique(sample[name][0][numbers == number]).tolist() for number in np.unique(numbers)]


@KINDS
@pytest.mark.parametrize(
    "values",
    [
        (np.int32(1), np.int64(2**40 + 1)),
        (np.uint8(1), np.uint64(2**64 - 1)),
        (np.int64(2**53 + 1), np.int8(-3)),
        (np.float16(1), np.float32(1e30)),
        (np.float32(1), np.float64(0.1)),
        (np.str_("a"), np.str_("longer")),
    ],
)
def test_a_field_is_widened_rather_than_changed(values, length):
    stored = shard(length)
    for number, value in enumerate(values):
        stored.add(fragment(number, own=np.full((2, 2), value)))
    assert by_fragment(stored.sample(200), "own") == [[value.item()] for value in values]


def test_a_field_keeps_its_dtype_while_that_changes_no_value():
    stored = shard()
    stored.add(fragment(0, own=np.ones((2, 2), np.float32)))
    stored.add(fragment(1, own=np.array([[0.5, np.nan]] * 2)))
    assert stored.sample(8).own.dtype == np.float32


@KINDS
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_field_of_any_length_stays_with_its_own_fragment(rows, length):
    stored = shard(length)
    for number in range(3):
        stored.add(fragment(number, own=np.full((rows, 2), number)))
    assert by_fragment(stored.sample(200), "own") == [[0], [1], [2]]


@KINDS
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"own": np.full((2, 2), 0.5)}, r"own was int64\[.*and is float64"),
        ({"own": np.zeros((2, 2, 1), np.int64)}, r"own was int64\[.*1\]"),
        ({}, "own was .* and is absent"),
    ],
)
def test_a_field_of_another_kind_or_shape_is_refused_by_name(second, message, length):
    stored = shard(length)
    stored.add(fragment(0, own=np.zeros((2, 2), np.int64)))
    with pytest.raises(ValueError, match=message):
        stored.add(fragment(1, **second))


def test_images_that_would_wrap_are_refused_by_name():
    stored = shard()
    stored.add(fragment(0, obs=np.zeros((3, 2, 32, 32), np.uint8)))
    with pytest.raises(ValueError, match="holds obs as uint8"):
        stored.add(fragment(1, obs=np.full((3, 2, 32, 32), 256, np.uint16)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"own": {"a": np.ones((3, 2)), "b": np.ones((1, 2))}}, "own/b has 1 rows"),
        ({"own": {1: np.ones((2, 2)), "1": np.zeros((2, 2))}}, "have the name own/1"),
        ({"steps": np.zeros((2, 2), int)}, "'steps'"),
        ({"steps": np.full((2, 2), 2)}, "'steps'"),
        ({"importance_weight": np.ones((2, 2))}, "'importance_weight'"),
    ],
)
def test_a_field_that_replay_would_misread_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        shard().add(fragment(0, **fields))


@KINDS
def test_rows_that_were_saved_without_masks_allow_every_action(length):
    old, resumed, joined = shard(length), shard(length), shard(length)
    old.add(fragment(0))
    load_rows(resumed, saved_rows(old))
    resumed.add(fragment(1, action_mask=np.zeros((3, 2, 4), bool)))
    for piece in pieces(deal([saved_rows(resumed), saved_rows(old)], 1)[0], 50):
        joined.load("policy", 1.0, piece)
    for sample in (resumed.sample(200), joined.sample(200)):
        assert by_fragment(sample, "action_mask") == [[True], [False]]
        assert_array_equal(sample.action_mask[0], sample.action_mask[1])
