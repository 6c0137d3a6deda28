import pickle
from collections import namedtuple

import numpy as np
import pytest

from flowrl import Batch
from flowrl.batch import Origin
from flowrl.trees import map_leaves, named_leaves


def make(length=2, columns=3, **fields):
    return Batch(**{"obs": np.zeros((length + 1, columns, 4)), "reward": np.ones((length, columns)), **fields})


def test_rows_count_filler_but_valid_rows_and_env_steps_do_not():
    batch = make(valid=[[1, 1, 1], [1, 0, 0]])
    assert (batch.length, batch.columns, batch.rows, batch.valid_rows, batch.env_steps) == (2, 3, 6, 4, 4)


def test_flags_default_to_an_episode_that_goes_on():
    batch = make()
    assert batch.valid.all()
    assert [flag.any() for flag in (batch.terminated, batch.truncated, batch.is_first)] == [False] * 3
    assert batch.is_first.shape == (3, 3)


def test_it_is_read_only_also_after_pickling_and_leaves_the_callers_array_writable():
    reward = np.ones((2, 3))
    batch = make(reward=reward, state={"h": np.zeros((2, 3))})
    for copy in (batch, pickle.loads(pickle.dumps(batch))):
        for array in (copy.reward, copy.state["h"]):
            with pytest.raises(ValueError, match="read-only"):
                array[0, 0] = 5
    with pytest.raises(AttributeError, match=r"replace\(reward="):
        batch.reward = reward
    assert reward.flags.writeable


def test_replace_adds_changes_and_removes_fields_in_a_copy():
    batch = make(policy="red", env_steps=5, old=np.zeros((2, 3)))
    changed = batch.replace(reward=np.full((2, 3), 7.0), new=np.ones((3, 3)), old=None)
    assert (changed.reward.sum(), "new" in changed, "old" in changed) == (42, True, False)
    assert (changed.policy, changed.env_steps) == ("red", 5)
    assert (batch.reward.sum(), "new" in batch, "old" in batch) == (6, False, True)


def test_flags_that_are_replaced_by_numbers_still_mask():
    batch = make(reward=[[1, 2, 3], [4, 5, 6]]).replace(valid=[[1, 0, 0], [0, 0, 1]])
    assert batch.reward[batch.valid].tolist() == [1, 6]


def test_a_field_may_hold_one_value_for_each_column():
    batch = make(state={"h": np.arange(3)[None]})
    assert Batch.concatenate([batch, batch]).state["h"].tolist() == [[0, 1, 2, 0, 1, 2]]


def test_stepped_is_a_flag_that_may_be_absent():
    batch = make(stepped=[[1, 0, 0], [0, 0, 1]])
    assert (batch.stepped.dtype, "stepped" in make(), "stepped" in batch.replace(stepped=None)) == (bool, False, False)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make(reward=np.ones(2)), r"reward must have the shape \[T, B\]"),
        (lambda: make(obs=np.zeros((2, 3))), r"obs must have the shape \[3, 3, ...\]"),
        (lambda: make(state={"h": np.zeros((2, 4))}), "state/h must have the shape"),
        (lambda: make(stepped=np.ones((1, 3))), r"stepped must have the shape \[2, 3, ...\], not"),
        (lambda: make(rows=np.zeros((2, 3))), "cannot name a field"),
        (lambda: make(blocks=2), "3 columns cannot be split into 2 blocks"),
        (lambda: make().replace(valid=None), "cannot be removed"),
        (lambda: Batch.concatenate([make(), make(length=3)]), "must agree"),
        (lambda: Batch.concatenate([make(), make(policy="red")]), "must agree"),
    ],
)
def test_a_malformed_batch_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_mistyped_field_gets_the_nearest_name():
    with pytest.raises(AttributeError, match="did you mean 'reward'"):
        _ = make().rewards


def test_concatenation_keeps_column_order_and_the_oldest_weights_version():
    first = make(columns=1, reward=[[1], [2]], origins=[Origin(0, 0, range(1), 0, 9)])
    second = make(columns=2, reward=[[3, 4], [5, 6]], origins=[Origin(1, 0, range(2), 0, 4)], env_steps=3)
    joined = Batch.concatenate([first, second])
    assert joined.reward.tolist() == [[1, 3, 4], [2, 5, 6]]
    assert ([origin.worker for origin in joined.origins], joined.weights_version, joined.env_steps) == ([0, 1], 4, 5)
    assert Batch.concatenate([first, make()]).weights_version is None


def test_trees_match_by_key_and_keep_their_types():
    pair = namedtuple("pair", "x y")
    total = map_leaves(lambda a, b: a + b, {"p": pair(1, 2), "q": [3]}, {"q": [30], "p": pair(10, 20)})
    assert (total["p"].y, total["q"]) == (22, [33])
    assert list(named_leaves(total, "obs")) == [("obs/p/0", 11), ("obs/p/1", 22), ("obs/q/0", 33)]
