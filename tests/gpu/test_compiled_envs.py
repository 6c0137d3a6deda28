"""Compiled envs on the learner's GPUs."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import flowrl
from flowrl.device_batch import DeviceBatch
from flowrl.testing.batches import check_batch
from tests.envs.compiled.toys import ThreeOrFive
from tests.plans.toys import Linear, compilations, make_plan, same


def train(num_devices, **settings):
    """Returns the results of four rounds of PPO, the policy's weights, and what the last two compiled."""
    settings |= {"normalize_obs": True, "normalize_rewards": True, "clip_rewards": True, "envs_per_worker": 4}
    plan = make_plan("ppo", env=ThreeOrFive, network=Linear, num_devices=num_devices, minibatches=2, **settings)
    with jax.default_matmul_precision("highest"), flowrl.start(plan) as run:
        results = [next(run), next(run)]
        with compilations() as compiled:
            results += [next(run), next(run)]
    return results, plan.resources["learner"].weights(), compiled


@pytest.mark.parametrize(("num_devices", "num_workers"), [(1, 0), (2, 2)])
def test_rows_reach_the_learner_without_a_visit_to_the_host(num_devices, num_workers, gpus, on_cpu, monkeypatch):
    if len(gpus) < num_devices:
        pytest.skip("this needs several GPUs, and there is one")
    with on_cpu():
        expected, expected_weights, _ = train(1, num_workers=num_workers)
    fetched, device_get = [], jax.device_get
    with monkeypatch.context() as patch:
        patch.setattr(DeviceBatch, "_read", lambda batch, *names: fetched.extend(batch._unread.intersection(names)))
        results, weights, compiled = train(num_devices, num_workers=num_workers)
    assert (fetched, compiled) == ([], [])
    for result, other in zip(results, expected, strict=True):
        batch = result.batch
        assert batch.device_set == set(gpus[:num_devices])
        assert batch.device_arrays["obs"].addressable_shards[0].data.shape == (9, batch.columns // num_devices, 2)
        assert same(device_get(batch.device_arrays["reward"]), batch.reward)
        assert same(
            (batch.obs, batch["action"], batch.reward), (other.batch.obs, other.batch.action, other.batch.reward)
        )
        assert result.episodes == other.episodes
    jax.tree.map(
        lambda one, other: assert_allclose(one, other, 1e-4, 1e-5), weights.arrays(), expected_weights.arrays()
    )


def test_a_stage_sees_an_ordinary_batch():
    workers = flowrl.RolloutWorkers(ThreeOrFive, flowrl.Policy(ThreeOrFive, Linear), envs_per_worker=2)
    first, second, third = flowrl.ParallelRollouts(workers, fragment_length=4) | flowrl.SyncGather() | flowrl.Take(3)
    added = first.replace(bonus=np.ones((4, 2), np.float32), log_prob=None)
    assert isinstance(added, DeviceBatch)
    assert added.device_arrays.keys() == added.fields.keys() == first.fields.keys() - {"log_prob"} | {"bonus"}
    wide, copied = second.replace(count=np.full((4, 2), 2**40)), pickle.loads(pickle.dumps(third))
    assert wide["count"][0, 0] == 2**40
    for batch in (first, added, wide, copied, flowrl.Batch.concatenate([third, copied])):
        check_batch(batch)
        assert all(type(leaf) is np.ndarray and not leaf.flags.writeable for leaf in batch.fields.values())
