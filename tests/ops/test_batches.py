import collections

import numpy as np
import pytest

from flowrl import AsyncGather, Batch, Concurrently, ConfigError, Fork, ParallelRollouts, StageError, Take, TrainOneStep
from flowrl.ops.batches import MixInReplay, SelectPolicies, StandardizeFields
from flowrl.testing import FakeLearner, FakeWorkers, fake_batches, run_plan


def test_selecting_routes_each_policys_batches_to_its_learner():
    cat, mouse = FakeLearner(policy="cat"), FakeLearner(policy="mouse")
    streams = {
        name: ParallelRollouts(FakeWorkers(learner.policy, name=name), fragment_length=4) | Take(count) | AsyncGather()
        for name, learner, count in [("cats", cat, 1), ("mice", mouse, 2)]
    }
    routes = Fork(cat=SelectPolicies("cat") | TrainOneStep(cat), mouse=SelectPolicies("mouse") | TrainOneStep(mouse))
    run_plan(Concurrently(**streams) | routes)
    assert [batch.policy for batch in cat.batches + mouse.batches] == ["cat"] * 2 + ["mouse"] * 4
    with pytest.raises(ConfigError, match="no workers before it act with a policy 'mose'; did you mean 'mouse'"):
        (Concurrently(**streams) | SelectPolicies("mose")).check()


@pytest.mark.parametrize("kind", [SelectPolicies, StandardizeFields])
@pytest.mark.parametrize("names", [(), (["a", "b"],)])
def test_names_must_be_given_one_by_one(kind, names):
    with pytest.raises(ConfigError, match="one or more names"):
        kind(*names)


def test_standardizing_ignores_filler_and_treats_components_apart():
    pairs = np.array([[[0, 7], [10, 7]], [[np.nan, 0], [5, 7]]], np.float32)
    batch = Batch(obs=np.zeros((3, 2)), reward=np.ones((2, 2)), valid=[[1, 1], [0, 1]], pairs=pairs)
    (result,) = StandardizeFields("pairs")([batch])
    np.testing.assert_allclose(result.pairs, [[[-(1.5**0.5), 0], [1.5**0.5, 0]], [[0, 0], [0, 0]]], atol=1e-6)
    assert (result.pairs.dtype, result.reward.sum()) == (np.float32, 4)
    (empty,) = StandardizeFields("pairs")([batch.replace(valid=np.zeros((2, 2), bool))])
    assert not empty.pairs.any()


@pytest.mark.parametrize(("name", "message"), [("rewrd", "did you mean 'reward'"), ("obs", "normalize_obs")])
def test_a_field_that_cannot_be_standardized_is_named(name, message):
    with pytest.raises(StageError, match=message):
        list(StandardizeFields(name)(fake_batches(1)))


@pytest.mark.parametrize(("ratio", "repeats"), [(0.1, 3), (1, 30), (2.5, 75)])
def test_mixing_yields_each_new_fragment_once_and_the_exact_share_of_repeats(ratio, repeats):
    fresh = fake_batches(30)
    mixed = list(MixInReplay(4, replays_per_fragment=ratio)(fresh))
    assert [batch for batch in mixed if batch.env_steps] == fresh
    assert len(mixed) == 30 + repeats


def test_repeats_are_drawn_evenly_from_the_same_policys_window():
    items = [b for pair in zip(fake_batches(20), fake_batches(20, policy="other"), strict=True) for b in pair]
    ages = collections.Counter()
    for batch in MixInReplay(3, replays_per_fragment=50)(items):
        if batch.env_steps:
            newest = batch
        elif newest.origins[0].first_row >= 8:
            assert batch.policy == newest.policy
            ages[(newest.origins[0].first_row - batch.origins[0].first_row) // 4] += 1
    assert dict(ages) == pytest.approx({0: 600, 1: 600, 2: 600}, abs=80)
