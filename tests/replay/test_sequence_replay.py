import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl import Batch, ConfigError, NStepReturns, Replay, ReplayBuffer, StoreToReplay, WiringError
from flowrl.ops.off_policy.sequences import Sequences
from flowrl.replay.shard import ShardSpec
from flowrl.testing import FakeLearner, FakeWorkers, fake_batches
from flowrl.trees import named_leaves
from tests.replay.saved import saved_rows


def make_shard(capacity=30, alpha=1.0):
    return ShardSpec(capacity=capacity, alpha=alpha, beta=1.0, seed=0, sequence_length=3)(0, 0)


def columns(labels, valid=(0, 1, 1, 1), **fields):
    """Sequences with one row of burn-in, whose rewards are their labels."""
    valid = np.broadcast_to(np.reshape(valid, (4, -1)), (4, len(labels)))
    return Batch(obs=np.zeros((5, len(labels))), reward=np.tile(labels, (4, 1)), valid=valid, **fields)


def priorities(shard):
    return saved_rows(shard)["priority"]


def sequences(count):
    fragments = [
        batch.replace(
            obs={"counters": batch.obs, "rest": (batch.is_first,)},
            action_mask=batch.obs[..., 2:] > 0,
            state={"h": batch.obs[:-1]},
        )
        for batch in fake_batches(count)
    ]
    return list((NStepReturns(3, 0.5) | Sequences(burn_in=2))(fragments))


def contents(batches, names):
    """Each column that has a valid row, as something that can be compared."""
    return {
        tuple((path, leaf.shape[0], leaf[:, b].tobytes()) for k in names for path, leaf in named_leaves(batch[k], k))
        for batch in batches
        for b in np.flatnonzero(batch.valid.any(axis=0))
    }


def collecting(replay, *, burn_in=2, policy=None):
    fragments = flowrl.ParallelRollouts(FakeWorkers(policy), fragment_length=4)
    if burn_in is not None:
        fragments |= Sequences(burn_in)
    return fragments | StoreToReplay(replay) | flowrl.AsyncGather()


def test_a_priority_is_nine_tenths_of_the_largest_error_and_a_tenth_of_the_mean_over_valid_rows():
    shard = make_shard()
    valid = [[0, 0], [1, 1], [1, 0], [1, 1]]
    shard.add(columns([0, 1], valid, priority=[[99, np.nan], [1, 10], [-2, 99], [6, 30]]))
    assert_allclose(priorities(shard), [0.9 * 6 + 0.1 * 3, 0.9 * 30 + 0.1 * 20])
    sample = shard.sample(3000)
    assert_allclose(sample.reward.mean(), 29 / 34.7, atol=2e-3)
    assert_allclose(sample.importance_weight, np.where(sample.reward, 5.7 / 29, 1), rtol=1e-6)
    errors = np.tile([[99.0], [-8], [0], [4]], sample.columns)
    assert shard.update_priorities(sample.replay_id[sample.valid], errors[sample.valid]) == 0
    shard.add(columns([2]))
    assert_allclose(priorities(shard), [0.9 * 8 + 0.1 * 4, 0.9 * 8 + 0.1 * 6, 29])


def test_capacity_counts_rows_and_columns_of_filler_take_none():
    shard = make_shard(capacity=10, alpha=0)
    shard.add(columns([1, 2, 3], [[0, 0, 0], [1, 0, 1], [1, 0, 0], [1, 0, 0]]))
    shard.add(columns([4], [0, 0, 0, 0]))
    assert (shard.rows(), set(shard.sample(300).reward[0])) == (4, {1, 3})
    shard.add(columns([5, 6]))
    sample = shard.sample(9000)
    assert shard.rows() == 7
    assert_allclose(np.bincount(sample.reward[0])[[3, 5, 6]] / 3000, 1 / 3, atol=0.03)


def test_updates_for_overwritten_or_lost_sequences_are_stale():
    shard = make_shard(capacity=6)
    shard.add(columns([0, 1]))
    sample = shard.sample(6)
    ids = sample.replay_id[sample.valid]
    shard.add(columns([2], priority=np.full((4, 1), 5.0)))
    assert shard.update_priorities(ids, np.full(6, 2.0)) == 3
    assert_allclose(priorities(shard), [2, 5])
    restarted = ShardSpec(capacity=6, alpha=1, beta=1, seed=0, sequence_length=3)(0, 1)
    restarted.add(columns([0, 1]))
    assert restarted.update_priorities(ids, np.full(6, 2.0)) == 6
    assert_allclose(priorities(restarted), [1, 1])


@pytest.mark.parametrize("alpha", [0, 1])
def test_samples_are_the_stored_sequences_also_on_another_number_of_shards(alpha):
    stored, options = sequences(6), {"sequence_length": 4, "priority_alpha": alpha, "executor": "inline"}
    names = list(stored[0].fields)
    with ReplayBuffer(400, num_shards=2, **options) as replay:
        list(StoreToReplay(replay)(batch.replace(priority=1 + batch.reward) for batch in stored))
        samples, saved, rows = replay.call_all("sample", 400, 2), replay.get_state(), sum(replay.stored_rows)
    assert (samples[0].blocks, samples[0].columns, rows) == (2, 200, sum(batch.valid_rows for batch in stored))
    assert contents(samples, names) == contents(stored, names)
    for count in (1, 2, 3, 20):
        with ReplayBuffer(400, num_shards=count, **options) as replay:
            replay.set_state(saved)
            samples = [replay.call(shard, "sample", 1600).result() for shard in np.flatnonzero(replay.stored_rows)]
            assert (contents(samples, names), sum(replay.stored_rows)) == (contents(stored, names), rows)
            states = (saved, replay.get_state())
            assert_allclose(*(np.concatenate([d["rows"]["priority"] for d in state["shards"]]) for state in states))


def test_a_saved_buffer_of_another_kind_or_shape_is_refused():
    with ReplayBuffer(100, sequence_length=4) as replay, ReplayBuffer(100) as plain:
        list(StoreToReplay(replay)(Sequences(burn_in=2)(fake_batches(1))))
        list(StoreToReplay(plain)(fake_batches(1)))
        saved, transitions = replay.get_state(), plain.get_state()
    collecting(replay).check()
    replay.check_state(saved)
    collecting(replay, burn_in=3).check()
    for buffer, state, message in [
        (replay, saved, "have 6 rows, but this plan's burn_in and n_step make 7"),
        (replay, transitions, "holds transitions, but this one holds sequences of sequence_length=4"),
        (plain, saved, "but this one holds transitions"),
        (ReplayBuffer(100, sequence_length=5), saved, "sequence_length=4, but .* sequence_length=5"),
    ]:
        with pytest.raises(ConfigError, match=message):
            buffer.check_state(state)


def test_the_replay_ratio_counts_a_sequence_as_its_length():
    learner = FakeLearner()
    replay = ReplayBuffer(400, sequence_length=4, warmup_rows=40, priority_alpha=0.6, num_shards=2, executor="inline")
    train = Replay(replay, batch_size=12) | flowrl.AsyncGather() | flowrl.TrainOneStep(learner)
    plan = flowrl.Concurrently(
        collect=collecting(replay, policy=learner.policy),
        train=train | flowrl.UpdatePriorities(replay),
        schedule=flowrl.ReplayRatio(replay, rows_per_env_step=2),
    )
    for result in plan | flowrl.Take(100):
        assert_array_equal([result.batch.valid.shape, result.batch.replay_id.shape], [(6, 3)] * 2)
    assert sum(replay.stored_rows) == pytest.approx(40 + 100 * 12 / 2, abs=40)


@pytest.mark.parametrize(
    ("length", "wiring", "message"),
    [
        (4, {"burn_in": None}, r"put Sequences\(burn_in=...\) before"),
        (None, {}, "give the buffer sequence_length=4"),
        (8, {}, "sequence_length=8, .* fragment_length=4; make the two equal"),
    ],
)
def test_a_buffer_that_does_not_match_its_plan_is_refused(length, wiring, message):
    with pytest.raises(WiringError, match=message):
        collecting(ReplayBuffer(100, sequence_length=length), **wiring).check()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Replay(ReplayBuffer(100, sequence_length=40), batch_size=64), "use a multiple, such as 80"),
        (lambda: ReplayBuffer(79, sequence_length=40, num_shards=2), "capacity must be .* at least 80"),
        (lambda: ReplayBuffer(100, priority_eta=2), "priority_eta must be between"),
        (lambda: make_shard(capacity=5).add(columns([0, 1])), "raise the capacity to 6"),
        (lambda: make_shard().add(columns([0], [1, 1, 1, 1])), "4 valid rows, but .* sequence_length=3"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build()
