"""How batches are joined and weights are sent, and the mistakes in that which are caught before a run."""

import numpy as np
import optax
import pytest

import flowrl
from flowrl import Batch, BroadcastWeights, ConcatBatches, SyncGather, Take, TrainOneStep, UpdateTargetNetwork
from tests.plans.toys import counters, rollouts


def parts():
    source = rollouts(counters()[0], fragment_length=4, envs_per_worker=2)
    learner = flowrl.Learner(source.policy, lambda model, batch, context: (batch.reward, {}, {}), optax.sgd(0.1))
    return source | SyncGather(), learner, source.actors


def test_batches_are_joined_in_order_and_never_across_policies():
    fragments = [Batch(obs=np.zeros((2, 1)), reward=[[n]], policy="ab"[n % 2]) for n in range(5)]
    joined = [(batch.policy, batch.reward[0].tolist()) for batch in ConcatBatches(rows=2)(fragments)]
    assert joined == [("a", [0, 2]), ("b", [1, 3]), ("a", [4])]


def test_workers_keep_their_weights_until_the_next_broadcast_and_the_lag_says_so():
    fragments, learner, workers = parts()
    results = list(fragments | TrainOneStep(learner) | BroadcastWeights(learner, workers, every_updates=3) | Take(7))
    assert [result.batch.weights_version for result in results] == [0, 0, 0, 3, 3, 3, 6]
    assert [result.weights_lag for result in results] == [0, 1, 2, 0, 1, 2, 0]


def test_broadcasting_a_learner_that_nothing_trains_is_refused():
    fragments, learner, workers = parts()
    with pytest.raises(flowrl.WiringError, match="nothing in this plan trains learner"):
        (fragments | BroadcastWeights(learner, workers)).check()


def test_two_rules_for_one_target_are_refused():
    fragments, learner, _ = parts()
    with pytest.raises(flowrl.WiringError, match="also moves the target"):
        (fragments | TrainOneStep(learner) | UpdateTargetNetwork(learner) | UpdateTargetNetwork(learner)).check()
