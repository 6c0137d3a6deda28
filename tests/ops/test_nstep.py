import numpy as np
import pytest

from flowrl import Batch, NStepReturns, StageError
from flowrl.batch import Origin


def cut(length, *, reward, worker=0, restart=0, **flags):
    """One column in fragments of that length. The observation is the row's number."""
    fields = {name: np.array(values)[:, None] for name, values in {"reward": reward, **flags}.items()}
    return [
        Batch(
            obs=np.arange(start, start + length + 1)[:, None],
            origins=[Origin(worker, restart, range(1), start, 0)],
            **{name: values[start : start + length] for name, values in fields.items()},
        )
        for start in range(0, len(reward), length)
    ]


def transitions(batches):
    """(observation, return, bootstrap factor, bootstrap observation) for each valid row."""
    return [
        (batch.obs[t, 0], batch.reward[t, 0], batch.discount[t, 0], batch.obs[t + batch.steps[t, 0], 0])
        for batch in batches
        for t in np.flatnonzero(batch.valid)
    ]


@pytest.mark.parametrize("length", [1, 2, 3, 4, 6, 12])
@pytest.mark.parametrize(
    ("flags", "factors"),
    [
        (["terminated"], [0.125, 0, 0, 0]),
        (["truncated"], [0.125, 0.125, 0.25, 0.5]),
        (["terminated", "truncated"], [0.125, 0, 0, 0]),
    ],
)
def test_returns_stop_at_the_episodes_end_wherever_fragments_are_cut(length, flags, factors):
    ends = dict.fromkeys(flags, np.arange(12) == 3)
    fragments = cut(length, reward=[1, 2, 4, 8, np.nan] + [1000] * 7, valid=np.arange(12) != 4, **ends)
    batches = list(NStepReturns(n=3, gamma=0.5)(fragments))
    found = transitions(batches)
    assert found[:4] == list(zip([0, 1, 2, 3], [3, 6, 8, 8], factors, [3, 4, 4, 4], strict=True))
    assert [row[0] for row in found] == [0, 1, 2, 3, *range(5, 12)]
    assert found[-2:] == [(10, 1500, 0.25, 12), (11, 1000, 0.5, 12)]
    assert sum(batch.env_steps for batch in batches) == 11
    assert {batch.length for batch in batches} == {length + 2}


def test_workers_rewards_are_never_mixed():
    ones, tens = cut(2, reward=[1] * 4), cut(2, reward=[10] * 4, worker=1)
    batches = list(NStepReturns(n=2, gamma=1)([ones[0], tens[0], ones[1], tens[1]]))
    returns = [[row[1] for row in transitions(b for b in batches if b.origins[0].worker == w)] for w in (0, 1)]
    assert returns == [[2, 2, 2, 1], [20, 20, 20, 10]]


def test_no_sum_spans_a_dropped_fragment():
    first, _, third = cut(2, reward=[1, 1, 10, 10, 100, 100])
    found = transitions(NStepReturns(n=2, gamma=1)([first, third]))
    assert found == [(0, 2, 1, 2), (1, 1, 1, 2), (4, 200, 1, 6), (5, 100, 1, 6)]


def test_kept_rows_count_as_stepped_where_there_is_a_recurrent_state():
    flags = {"reward": [1] * 4, "valid": [1, 1, 0, 1]}
    batches = list(NStepReturns(n=2, gamma=1)(cut(2, state=[7, 8, 9, 7], **flags)))
    assert [batch.stepped[:, 0].tolist() for batch in batches] == [[0, 1, 1], [1, 0, 1], [1, 0, 0]]
    assert [batch.valid[:, 0].tolist() for batch in batches] == [[0, 1, 0], [1, 0, 0], [1, 0, 0]]
    assert not any("stepped" in batch for batch in NStepReturns(n=2, gamma=1)(cut(2, **flags)))


def test_a_value_for_each_column_passes_through():
    fragments = [batch.replace(level=[[5]]) for batch in cut(2, reward=[1] * 4)]
    assert [batch.level.tolist() for batch in NStepReturns(n=3, gamma=1)(fragments)] == [[[5]]] * 3


def test_applying_it_twice_is_refused():
    with pytest.raises(StageError, match="right after the rollouts"):
        list((NStepReturns(2, 0.5) | NStepReturns(2, 0.5))(cut(2, reward=[1, 1])))
