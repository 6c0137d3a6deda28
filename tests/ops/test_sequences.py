import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flowrl import Batch, NStepReturns, StageError, WiringError
from flowrl.ops.off_policy.sequences import Sequences
from flowrl.testing import fake_batches
from flowrl.trees import named_leaves


def counting(count, length, **options):
    """Fragments whose `row` counts from 1, acted on by a cell that counts from 7 in each episode."""
    return [
        batch.replace(
            obs={"counters": batch.obs, "rest": (batch.is_first,)},
            action_mask=np.ones((length + 1, batch.columns, 2), bool),
            state={"count": 7 + batch.obs[:-1, :, 3]},
            row=np.tile(1 + index * length + np.arange(length)[:, None], batch.columns),
        )
        for index, batch in enumerate(fake_batches(count, length=length, **options))
    ]


def chain(n, burn_in):
    return Sequences(burn_in) if n is None else NStepReturns(n, 0.5) | Sequences(burn_in)


@pytest.mark.parametrize("n", [None, 1, 3])
@pytest.mark.parametrize(("length", "burn_in"), [(4, 0), (4, 2), (4, 9), (1, 3)])
def test_every_row_is_valid_once_after_the_rows_that_came_before_it(length, burn_in, n):
    fragments = counting(24 // length, length)
    stepped = np.concatenate([fragment.valid for fragment in fragments])
    sequences = list(chain(n, burn_in)(fragments))
    for batch in sequences:
        rows = batch.origins[0].first_row + np.arange(batch.length)
        real = (rows >= 0) & (rows < 24)
        assert batch.length == burn_in + length + (n or 1) - 1
        assert_array_equal(batch.row[:, 0], np.where(real, rows + 1, 0))
        assert_array_equal(batch.stepped, stepped[rows.clip(0, 23)] & real[:, None])
        assert not batch.valid[:burn_in].any()
        assert not (batch.valid & ~batch.stepped).any()
        assert len(batch.action_mask) == len(batch.obs["rest"][0]) == batch.length + 1
    for column in range(2):
        found = np.concatenate([batch.row[batch.valid[:, column], column] for batch in sequences])
        assert_array_equal(found, 1 + np.flatnonzero(stepped[:, column]))
    assert sum(batch.env_steps for batch in sequences) == stepped.sum()


@pytest.mark.parametrize("n", [None, 3])
@pytest.mark.parametrize("burn_in", [0, 3, 9])
def test_a_cell_that_is_run_from_the_stored_state_counts_7_plus_the_step(burn_in, n):
    for batch in chain(n, burn_in)(counting(8, 4)):
        (count,) = batch.state["count"]
        for t in range(batch.length):
            count = np.where(batch.is_first[t], 7, count)
            assert_array_equal(count[batch.stepped[t]], 7 + batch.obs["counters"][t, batch.stepped[t], 3])
            count = count + batch.stepped[t]


def test_the_state_is_that_of_each_columns_first_stepped_row():
    batch = Batch(obs=np.zeros((3, 2)), reward=np.ones((2, 2)), valid=[[1, 0], [1, 1]], state=[[7, 0], [8, 20]])
    assert next(Sequences(burn_in=2)([batch])).state.tolist() == [[7, 20]]


def test_returns_are_those_of_n_step_alone_and_no_state_is_needed():
    plain = list(NStepReturns(3, 0.5)(fake_batches(5)))
    for before, batch in zip(plain, Sequences(burn_in=3)(plain), strict=True):
        assert ("state" in batch, "stepped" in batch) == (False, True)
        for path, leaf in named_leaves(before.fields):
            assert_array_equal(batch[path][3:], leaf)


@pytest.mark.parametrize("n", [None, 3])
@pytest.mark.parametrize("cause", ["dropped", "restart"])
def test_no_burn_in_reaches_across_a_break(cause, n):
    first, second, third = counting(3, 4, episode_length=50)
    if cause == "restart":
        third = Batch.unchecked(dict(second.fields), origins=(second.origins[0]._replace(restart=1),))
    after = [batch for batch in chain(n, 6)([first, third]) if batch.row.max() > 4]
    assert after
    assert all(batch.row[batch.stepped].min() >= third.row.min() for batch in after)


def test_each_worker_has_its_own_history():
    mixed = [batch for pair in zip(fake_batches(3), fake_batches(3, worker=1), strict=True) for batch in pair]
    for batch in list(Sequences(burn_in=4)(mixed))[2:]:
        assert batch.stepped[:4].any()
        assert_array_equal(batch.obs[..., 0], batch.origins[0].worker)


@pytest.mark.parametrize(
    ("operator", "message"),
    [(Sequences(1) | NStepReturns(2, 0.5), "move it before Sequences"), (Sequences(1) | Sequences(1), "remove one")],
)
def test_a_wrong_order_is_refused(operator, message):
    with pytest.raises(WiringError, match=message):
        list(operator(fake_batches(1)))


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([Batch.concatenate(fake_batches(2))], "each worker's own fragments"),
        ([fake_batches(1)[0].replace(state=np.zeros((1, 2)))], "state of every row"),
        ([Batch(obs=np.zeros((3, 1)), reward=np.ones((2, 1)), steps=np.ones((2, 1)))] * 2, "need origins"),
    ],
)
def test_fragments_that_cannot_be_joined_are_refused(items, message):
    with pytest.raises(StageError, match=message):
        list(Sequences(burn_in=1)(items))
