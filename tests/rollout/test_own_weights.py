"""Weights and env params that one worker has for itself."""

import dataclasses

import numpy as np
import optax
import pytest

import flowrl
from flowrl import ConfigError, NonFiniteError, ParallelRollouts, SyncGather, Take, Tap
from flowrl.testing import FakeWorkers
from tests.envs.multi_agent_fakes import Staggered, make_store, rollouts
from tests.rollout.harness import always, episodes_of, make_workers, sample


def actions(workers):
    """The actions that each worker takes in its next fragment."""
    batches = [sample(workers, worker=worker)[0].batch for worker in range(workers.count)]
    return [set(batch.action[batch.valid].tolist()) for batch in batches]


@pytest.mark.parametrize("executor", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
def test_each_worker_acts_with_its_own_until_the_next_broadcast_also_after_it_is_replaced(executor):
    with make_workers(num_workers=3, executor=executor) as workers:
        workers.publish(workers.policy.weights_key, always(0))
        workers.set_worker_weights(0, always(1))
        workers.set_worker_weights(1, always(2))
        assert actions(workers) == actions(workers) == [{1}, {2}, {0}]
        workers.replace(1, 0, "it was lost")
        workers.replace(2, 0, "it was lost")
        assert actions(workers) == [{1}, {2}, {0}]
        workers.publish(workers.policy.weights_key, always(3))
        workers.replace(0, 0, "it was lost")
        assert actions(workers) == [{3}, {3}, {3}]


def test_in_a_plan_they_hold_until_broadcast_weights_and_stages_on_the_worker_see_them():
    class Sees(flowrl.Operator):
        def __init__(self, learner):
            self.learner = learner

        def process(self, batch):
            yield batch.replace(seen=np.full((1, 3), self.context.weights(self.learner).params["logits"].argmax()))

    def give(result):
        if result.updates == 1:
            workers.set_worker_weights(1, dataclasses.replace(learner.weights(), params=always(4).params))

    workers = make_workers(num_workers=2)
    learner = flowrl.Learner(workers.policy, lambda model, batch, context: (batch.reward, {}, {}), optax.sgd(0.0))
    plan = ParallelRollouts(workers, fragment_length=4) | Sees(learner) | SyncGather() | flowrl.TrainOneStep(learner)
    plan = plan | Tap(give) | flowrl.BroadcastWeights(learner, workers, every_updates=6) | Take(8)
    batches = [result.batch for result in plan]
    assert [batch.seen[0, 0] for batch in batches] == [0, 0, 0, 4, 0, 4, 0, 0]
    assert [bool((batch.action == 4).all()) for batch in batches] == [False] * 3 + [True, False, True, False, False]


def test_the_callers_arrays_may_change_afterwards():
    with make_workers() as workers:
        workers.set_worker_weights(0, weights := always(1))
        weights.params["logits"][:] = always(2).params["logits"]
        assert actions(workers) == [{1}]


@pytest.mark.parametrize("executor", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
def test_with_many_agents_a_broadcast_ends_them_even_if_the_policy_has_not_changed(executor):
    store = make_store()
    workers = rollouts(Staggered, store, num_workers=2, executor=executor).actors

    def sevens():
        return [all((array == 7).all() for array in own.values()) for own in workers.call_all("weights", "policy")]

    with workers:
        weights = store.weights("policy")
        params = {path: np.full(array.shape, 7) for path, array in weights.params.items()}
        workers.set_worker_weights(1, dataclasses.replace(weights, params=params))
        assert sevens() == [False, True]
        workers.replace(1, 0, "it was lost")
        assert sevens() == [False, True]
        store.send_weights(workers)
        assert sevens() == [False, False]

        store.add("scripted", script=flowrl.random_script)
        with pytest.raises(ConfigError, match="say whose weights"):
            workers.set_worker_weights(0, weights)
        with pytest.raises(ConfigError, match="is scripted"):
            workers.set_worker_weights(0, weights, policy="scripted")


def test_weights_that_cannot_work_are_refused_and_the_worker_keeps_what_it_had():
    def weights(**params):
        return flowrl.Weights(0, params, {})

    workers = make_workers(num_workers=2)
    with pytest.raises(ConfigError, match="is not running"):
        workers.set_worker_weights(0, always(1))
    with workers:
        workers.publish(workers.policy.weights_key, always(3))
        for worker, given, error, message in [
            (2, always(1), ConfigError, "index.*at most 1"),
            (0, always(1).params, ConfigError, "takes Weights, not dict"),
            (0, weights(), ConfigError, "lack 'logits'"),
            (0, weights(logits=np.zeros(5), more=np.zeros(1)), ConfigError, "an unknown 'more'"),
            (0, weights(logits=np.zeros(4)), ConfigError, r"shape \(4,\).*needs \(5,\)"),
            (0, weights(logits={"nested": np.zeros(5)}), ConfigError, "arrays of numbers by path"),
            (0, weights(logits=np.full(5, np.nan)), NonFiniteError, "'logits'"),
            (0, weights(logits=np.full(5, 1e300)), NonFiniteError, "'logits'"),
        ]:
            with pytest.raises(error, match=message):
                workers.set_worker_weights(worker, given)
        with pytest.raises(ConfigError, match="no policy 'polcy'"):
            workers.set_worker_weights(0, always(1), policy="polcy")
        assert actions(workers) == [{3}, {3}]


def env_params(workers):
    return [episodes_of(sample(workers, worker=worker))[0].info for worker in range(workers.count)]


def test_own_env_params_hold_through_a_replacement_and_a_resume_until_they_are_set_for_all():
    with FakeWorkers() as workers:
        workers.set_worker_env_params(1, goal=5, wind=2)
        workers.set_env_params(wind=1, length=3)
        workers.replace(1, 0, "it was lost")
        expected = [{"wind": 1, "length": 3}, {"wind": 1, "length": 3, "goal": 5}]
        assert env_params(workers) == expected
        state = workers.get_state()
    with workers:
        assert env_params(workers) == [{}, {}]
        workers.set_state(state)
        assert env_params(workers) == expected
        workers.set_env_params(goal=0)
        assert [params["goal"] for params in env_params(workers)] == [0, 0]
    with FakeWorkers(num_workers=1) as fewer:
        fewer.set_state(state)
        assert env_params(fewer) == expected[:1]
