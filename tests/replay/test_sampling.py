import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrl import Batch, NStepReturns, ReplayBuffer, Stream, TrainResult, UpdatePriorities, train
from flowrl.batch import Origin
from flowrl.replay.shard import ShardSpec


def make_shard(capacity=100, alpha=1.0, beta=1.0):
    return ShardSpec(capacity=capacity, alpha=alpha, beta=beta, seed=0)(0, 0)


def rows(labels, **fields):
    """One column, whose rewards label its rows."""
    fields = {name: np.array(values, float)[:, None] for name, values in {"reward": labels, **fields}.items()}
    return Batch(obs=np.zeros((len(labels) + 1, 1)), **fields)


def shares(sample):
    return np.bincount(sample.reward[0].astype(int)) / sample.columns


def weights(sample):
    return [sample.importance_weight[sample.reward == label][0] for label in np.unique(sample.reward)]


def fragments(count, length=4, columns=2, worker=0):
    """An endless episode in each column: the observation counts up from a number that tells the columns apart."""
    for index in range(count):
        obs = index * length + np.arange(length + 1)[:, None] + 1000 * (1 + np.arange(columns) + columns * worker)
        origin = Origin(worker, 0, range(columns), index * length, 0)
        yield Batch(obs=obs, reward=np.ones((length, columns)), origins=[origin])


def test_rows_are_drawn_by_priority_and_a_new_one_enters_at_the_highest():
    shard = make_shard()
    shard.add(rows([0, 1, 2, 3], priority=[1, 2, 3, 4]))
    sample = shard.sample(1000)
    assert_allclose(shares(sample), [0.1, 0.2, 0.3, 0.4], atol=1e-3)
    assert_allclose(weights(sample), [1, 1 / 2, 1 / 3, 1 / 4])
    shard.add(rows([4]))
    assert_allclose(shares(shard.sample(1400)), np.array([1, 2, 3, 4, 4]) / 14, atol=1e-3)


def test_alpha_and_beta_are_exponents_and_a_td_errors_sign_is_dropped():
    shard = make_shard(alpha=0.5, beta=0.5)
    shard.add(rows([0, 1]))
    shard.update_priorities(shard.sample(2).replay_id[0], np.array([1.0, -16]))
    sample = shard.sample(1000)
    assert_allclose(shares(sample), [0.2, 0.8], atol=1e-3)
    assert_allclose(weights(sample), [1, 0.5])


def test_every_block_of_a_sample_spans_the_whole_buffer():
    shard = make_shard()
    shard.add(rows([0, 1, 2, 3]))
    sample = shard.sample(4, blocks=3)
    assert (sample.blocks, np.sort(sample.reward.reshape(3, 4)).tolist()) == (3, [[0, 1, 2, 3]] * 3)


def test_uniform_draws_skip_filler():
    shard = make_shard(alpha=0)
    shard.add(rows([0, 1, 2], valid=[1, 0, 1]))
    assert_allclose(shares(shard.sample(10_000)), [0.5, 0, 0.5], atol=0.02)


@pytest.mark.parametrize("num_shards", [0, 2])
def test_updates_for_overwritten_rows_are_counted_and_spare_the_new_rows(num_shards):
    last = max(0, num_shards - 1)
    with ReplayBuffer(
        5 * (last + 1), priority_alpha=1, priority_beta=1, num_shards=num_shards, executor="inline"
    ) as replay:
        replay.call(last, "add", rows([0, 1, 2, 3])).result()
        old = replay.call(last, "sample", 4).result()
        replay.call(last, "add", rows([0, 1, 2, 3], priority=[1, 2, 3, 4])).result()
        result = TrainResult(batch=old, outputs={"td_error": np.full((1, 4), 100.0)})
        report = train(Stream([result]) | UpdatePriorities(replay), progress=False).report
        assert report["stale_priority_updates"] == 4
        assert_allclose(shares(replay.call(last, "sample", 1000).result()), [0.1, 0.2, 0.3, 0.4], atol=1e-3)


@pytest.mark.parametrize("n", [1, 3])
def test_each_frame_is_stored_once(n):
    # Two columns of 41 observations, and the filler before their first rows, fill it exactly.
    shard = make_shard(capacity=2 * (41 + n - 1))
    for batch in list(NStepReturns(n, 0.5)(fragments(10)))[:10]:
        shard.add(batch)
    sample = shard.sample(1000)
    assert shard.rows() == len(np.unique(sample.obs[0])) == 2 * (40 - (n - 1))


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("capacity", [14, 37, 64])
def test_rows_keep_their_own_successors_as_two_workers_wrap_the_ring(capacity, alpha):
    shard = make_shard(capacity, alpha)
    mixed = [batch for pair in zip(fragments(20), fragments(20, worker=1), strict=True) for batch in pair]
    for batch in list(NStepReturns(3, 0.5)(mixed))[:40]:
        shard.add(batch)
        sample = shard.sample(2000)
        assert_array_equal(sample.obs[1], sample.obs[0] + 3)
        assert_array_equal(sample.reward, 1.75)
        assert len(np.unique(sample.obs[0])) == shard.rows()
        assert np.isin(batch.obs[:-1][batch.valid], sample.obs[0]).all()
    assert (sample.obs[0] % 1000).min() >= 80 - capacity
