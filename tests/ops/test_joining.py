"""Which fragments are joined, and what their own fields become."""

import numpy as np
import pytest

from flowrl import Batch, NStepReturns, Sequences
from flowrl.batch import Origin
from tests.ops.test_nstep import cut


def one_step(obs, reward, **fields):
    return Batch(obs={"place": np.float32([[obs], [obs + 1]])}, reward=[[reward]], **fields)


def valid(batches, name):
    return [x for batch in batches for x in np.broadcast_to(batch[name], batch.valid.shape)[batch.valid].tolist()]


def from_row(row):
    return [Origin(0, 0, range(1), row, 0)]


UNRELATED = {
    "other observations": [one_step(0, 1), one_step(20, 10)],
    "a new episode": [one_step(0, 1), one_step(1, 10, is_first=[[1], [0]])],
    "other fields": [one_step(0, 1), one_step(1, 10, bonus=[[1]])],
    "another group's worker": [one_step(0, 1, origins=from_row(0)), one_step(20, 10, origins=from_row(1))],
}


@pytest.mark.parametrize("case", UNRELATED)
def test_unrelated_fragments_share_no_return_and_no_burn_in(case):
    assert valid(list(NStepReturns(3, 1.0)(UNRELATED[case])), "reward") == [1, 10]
    assert [batch.stepped[:, 0].tolist() for batch in Sequences(burn_in=1)(UNRELATED[case])] == [[0, 1]] * 2


def test_fragments_without_origins_are_joined_where_they_link_up():
    related = [one_step(0, 1), one_step(1, 10)]
    assert valid(list(NStepReturns(3, 1.0)(related)), "reward") == [11, 10]
    assert list(Sequences(burn_in=1)(related))[1].stepped.all()


def with_levels(length):
    return [batch.replace(level=[[number]]) for number, batch in enumerate(cut(length, reward=[1] * 12))]


@pytest.mark.parametrize("length", [1, 2, 4])
def test_rows_that_are_carried_over_keep_their_own_columns_value(length):
    batches = list(NStepReturns(4, 1.0)(with_levels(length)))
    assert valid(batches, "level") == [row // length for row in range(12)]
    assert sorted(valid([Batch.concatenate(batches)], "level")) == valid(batches, "level")


def test_a_columns_value_that_changes_within_a_sequence_is_named_once(caplog):
    sequences = list((NStepReturns(2, 1.0) | Sequences(burn_in=1))(with_levels(4)))
    assert {batch.level.shape for batch in sequences} == {(1, 1)}
    assert caplog.text.count("the field 'level' has one value for each column") == 1
