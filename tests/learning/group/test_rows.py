"""Batches by reference, with a dict in place of Ray's object store."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import flowrl
from flowrl import ActorLostError, Batch, ConcatBatches
from flowrl.batch import Origin
from flowrl.dataflow.failure import RowsLostError
from flowrl.learning.group import rows
from flowrl.learning.group.rows import ReferencedBatch
from flowrl.runs.saving.state import decode, encode


class Store(dict):
    def __init__(self):
        super().__init__()
        self.fetched = []

    def put(self, value):
        self[key := len(self)] = pickle.dumps(value)
        return key

    def fetch(self, keys, timeout_s):
        if None in (found := [self[key] for key in keys]):
            raise ActorLostError("it is gone")
        self.fetched += keys
        return list(map(pickle.loads, found))


@pytest.fixture
def store(monkeypatch):
    store = Store()
    monkeypatch.setattr(rows, "put", store.put)
    monkeypatch.setattr(rows, "fetch", store.fetch)
    monkeypatch.setattr(rows, "MIN_PIECE_BYTES", 1)
    return store


def numbered(columns, first=1, *, dtype=np.uint8, **options):
    obs = np.tile(np.arange(first, first + columns, dtype=dtype), (3, 1))
    reward = obs[:-1].astype(np.float32)
    return Batch(obs={"image": obs[..., None], "speed": obs}, reward=reward, valid=reward != 2, **options)


def sent(batch, members=2):
    return pickle.loads(pickle.dumps(rows.by_reference(members, batch)))


def assert_same(one, other):
    jax.tree.map(assert_array_equal, one.fields, other.fields)
    assert_same_outline(one, other)


def assert_same_outline(one, other):
    for name in ("length", "columns", "rows", "valid_rows", "policy", "origins", "blocks", "env_steps"):
        assert getattr(one, name) == getattr(other, name), name
    assert repr(one) == repr(other)


@pytest.mark.parametrize("columns", [(4, 4), (4, 3), (3, 3)])
def test_fragments_are_joined_without_a_fetch_and_read_as_if_they_had_been_sent(store, columns):
    origins = [(Origin(worker, 0, range(count), 0, 7 - worker),) for worker, count in enumerate(columns)]
    parts = [numbered(count, 1 + 4 * at, origins=origins[at]) for at, count in enumerate(columns)]
    joined, expected = rows.join([sent(part) for part in parts]), Batch.concatenate(parts)
    assert_same_outline(joined, expected)
    assert (type(joined), joined.weights_version, store.fetched) == (ReferencedBatch, 6, [])
    assert_same(joined, expected)


def test_a_member_fetches_only_its_own_observations_of_each_block(store):
    own = np.tile([False, False, True, True], 2)
    fetched = rows.for_members(sent(numbered(8, blocks=2)), 2).fetch(own)
    assert fetched.obs["speed"][0].tolist() == [0, 0, 3, 4, 0, 0, 7, 8]
    assert (fetched.reward[0].tolist(), fetched.blocks, len(store.fetched)) == ([1, 2, 3, 4, 5, 6, 7, 8], 2, 2)


def test_every_member_sees_all_of_64_bit_integers(store):
    fetched = rows.for_members(sent(numbered(2, dtype=np.int64)), 2).fetch(np.array([True, False]))
    assert fetched.obs["speed"][0].tolist() == [1, 2]


def test_the_ids_of_a_prioritized_sample_are_read_without_a_fetch(store):
    batch = sent(numbered(2, replay_id=np.array([[5, 6], [7, 8]])))
    assert (batch.replay_id[batch.valid].tolist(), store.fetched) == ([5, 7], [])


def test_asking_for_a_field_that_it_lacks_fetches_nothing(store):
    batch = sent(numbered(2))
    with pytest.raises(AttributeError, match="no field 'rewards'; did you mean 'reward'"):
        _ = batch.rewards
    assert (getattr(batch, "cost", None), store.fetched) == (None, [])


def test_a_changed_pickled_or_saved_copy_is_an_ordinary_batch(store):
    batch, arrays = sent(numbered(2)), []
    for copy in (batch.replace(), pickle.loads(pickle.dumps(batch)), decode(encode(batch, arrays), arrays)):
        assert type(copy) is Batch
        assert_same(copy, numbered(2))


def test_a_checkpoint_keeps_the_waiting_fragments_that_are_not_lost(store):
    concat, (lost, kept) = ConcatBatches(rows=12), (sent(numbered(2, first)) for first in (1, 3))
    store[0] = None
    assert not [*concat.process(lost), *concat.process(kept)]
    (saved,) = concat.get_state()["waiting"]
    assert_same(saved, numbered(2, 3))
    with pytest.raises(RowsLostError, match="rows cannot be fetched: it is gone"):
        _ = lost.obs


def test_restored_fragments_are_joined_without_a_fetch_so_that_training_finds_any_loss(store):
    concat = ConcatBatches(rows=8)
    concat.set_state({"waiting": [numbered(2)]})
    (joined,) = concat.process(sent(numbered(2, 3)))
    assert (type(joined), store.fetched) == (ReferencedBatch, [])
    assert_same(joined, numbered(4))


def test_a_stage_that_reads_a_lost_batch_drops_and_counts_it_unless_it_keeps_reading_it(store):
    lost, kept = sent(numbered(3)), sent(numbered(2, 5))
    store[0] = None
    with flowrl.start(
        flowrl.Stream([lost, kept]) | flowrl.Map(lambda batch: batch.reward.sum()), executor="inline"
    ) as run:
        assert (list(run), run.report()["rows_dropped"]) == ([22], 4)
    with pytest.raises(flowrl.FlowrlError, match="rows cannot be fetched"):
        list(flowrl.start(flowrl.Stream([1, 2]) | flowrl.Map(lambda _: lost.reward), executor="inline"))
