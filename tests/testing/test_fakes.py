import numpy as np
import pytest

from flowrl import (
    Batch,
    ConfigError,
    Map,
    ParallelRollouts,
    StageError,
    SyncGather,
    Take,
    Tap,
    TrainOneStep,
    Weights,
)
from flowrl.testing import FakeLearner, FakeWorkers, fake_batches


def test_fragments_follow_one_another_in_the_real_layout():
    batches = fake_batches(6, length=3, columns=2, episode_length=2, worker=7)
    for before, after in zip(batches, batches[1:], strict=False):  # noqa: RUF007
        np.testing.assert_array_equal(before.obs[-1], after.obs[0])
    for batch in batches:
        steps = batch.obs[..., 3]
        np.testing.assert_array_equal(steps[1:][batch.valid], steps[:-1][batch.valid] + 1)
        np.testing.assert_array_equal(batch.valid, ~batch.is_first[1:])
        assert (batch.obs[..., 0] == 7).all()
    column = {
        name: np.concatenate([b[name][:, 0] for b in batches[:2]]).tolist() for name in ("terminated", "truncated")
    }
    assert column == {"terminated": [0, 1, 0, 0, 0, 0], "truncated": [0, 0, 0, 0, 1, 0]}


def test_workers_report_their_steps_episodes_and_env_parameters():
    learner = FakeLearner()
    workers = FakeWorkers(learner.policy, num_workers=1, envs_per_worker=1, episode_length=3)
    plan = ParallelRollouts(workers, fragment_length=4) | SyncGather() | TrainOneStep(learner)
    results = list(plan | Tap(lambda _: workers.set_env_params(level=2)) | Take(2))
    episodes = [(e.total_reward, e.length, e.info) for result in results for e in result.episodes]
    assert episodes == [(6, 3, {}), (6, 3, {"level": 2})]
    assert (workers.env_steps, len(learner.batches), learner.w) == (6, 2, 1.5)


GOOD = fake_batches(2)[1]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (GOOD.replace(reward=np.full((4, 2), np.nan, np.float32)), "'reward' has a NaN"),
        (GOOD.replace(valid=np.ones((4, 2), bool)), "row 0 of column 0 ends an episode"),
        (GOOD.replace(note=np.full((4, 2), "a")), "only numbers"),
        (GOOD.replace(reward=GOOD.reward.astype(np.float64)), r"differs from the first in reward \(float32"),
        (Batch(**GOOD.fields, origins=GOOD.origins * 2), "origins account for 4"),
        (Batch(**GOOD.fields, origins=[GOOD.origins[0]._replace(weights_version=9)]), "weights 9"),
    ],
)
def test_the_learner_refuses_bad_batches(batch, message):
    with pytest.raises(StageError, match=message):
        list(TrainOneStep(FakeLearner())([GOOD, batch]))


def test_the_learner_ignores_filler():
    learner = FakeLearner()
    noisy = GOOD.replace(reward=np.where(GOOD.valid, np.float32(2), np.float32("nan")))
    empty = noisy.replace(valid=np.zeros((4, 2), bool))
    assert [result.updates for result in TrainOneStep(learner)([noisy, empty])] == [1, 1]
    assert learner.w == 1.0


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ([{"w": 1.0}], "not a dict"),
        ([Weights(1, {"w": np.inf}, {})], "not finite"),
        ([Weights(2, {}, {}), Weights(1, {}, {})], "was sent 1"),
    ],
)
def test_workers_refuse_bad_weights(sent, message):
    workers, sent = FakeWorkers(num_workers=1), iter(sent)
    publish = Map(lambda _: workers.publish(workers.policy.weights_key, next(sent)))
    with pytest.raises(StageError, match=message):
        list(ParallelRollouts(workers, fragment_length=2) | SyncGather() | publish)


def test_workers_take_a_policy_not_a_learner():
    with pytest.raises(ConfigError, match=r"FakeLearner's \.policy"):
        FakeWorkers(FakeLearner())
