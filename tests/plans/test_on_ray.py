"""The built-in plans on real actors, where replies arrive in an order of their own."""

import itertools

import numpy as np
import pytest

from flowrl import Take
from flowrl.replay.shard import shard_of
from tests.plans.toys import Linear, SlowFirstWorker, make_plan, same

pytestmark = pytest.mark.usefixtures("ray")


def on_ray(name, **settings):
    plan = make_plan(name, env="CartPole-v1", executor="ray", num_workers=2, **settings)
    return plan.insert_after("ParallelRollouts", SlowFirstWorker())


@pytest.mark.parametrize("name", ["ppo", pytest.param("dqn", marks=pytest.mark.slow)])
def test_a_synchronous_plan_gives_the_same_weights_inline_and_on_ray_with_a_slow_worker(name):
    settings = {"hidden_sizes": (), "normalize_obs": True, "normalize_rewards": True, "minibatches": 2}
    settings |= {"epsilon_env_steps": 64, "learning_rate": 0.01}
    plans = [on_ray(name, **settings), make_plan(name, env="CartPole-v1", num_workers=2, **settings)]
    runs = [list(plan | Take(8)) for plan in plans]
    remote, inline = (plan.resources["learner"].weights() for plan in plans)
    assert same((remote.params, remote.scales), (inline.params, inline.scales))
    assert [result.metrics for result in runs[0]] == [result.metrics for result in runs[1]]
    assert {result.weights_lag for result in runs[0]} == {0 if name == "ppo" else None}


@pytest.mark.slow
def test_appo_bounds_each_workers_staleness_by_its_own_requests_and_starves_nobody():
    trained = {0: [], 1: []}
    for result in itertools.islice(on_ray("appo", network=Linear, max_in_flight=2), 2000):
        [origin] = result.batch.origins
        trained[origin.worker].append((origin.weights_version, result.updates))
        if min(map(len, trained.values())) == 8:
            break
    for history in trained.values():
        assert len(history) >= 8
        # A fragment's weights have learned from the same worker's fragment of two requests before.
        assert all(version >= earlier for (_, earlier), (version, _) in zip(history, history[2:], strict=False))


@pytest.mark.parametrize("prefetch_batches", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_apex_trains_on_both_workers_through_both_shards(prefetch_batches):
    plan = on_ray("apex", network=Linear, num_shards=2, prefetch_batches=prefetch_batches)
    assert ("train/Prefetch" in plan.stage_names) == bool(prefetch_batches)
    workers, shards, reweighted = set(), set(), False
    for result in itertools.islice(plan, 2000):
        workers |= {episode.worker for episode in result.episodes}
        shards |= set(shard_of(result.batch.replay_id).ravel().tolist())
        reweighted |= bool(np.ptp(result.batch.importance_weight) > 0)
        if len(workers) == len(shards) == 2 and result.updates >= 20:
            break
    assert (workers, shards, reweighted) == ({0, 1}, {0, 1}, True)
    assert np.any(plan.resources["learner"].weights().params["actor"] != 0)
