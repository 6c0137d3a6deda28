"""Users' own trainers, and their own objects with a learner's methods, in built-in stages."""

import numpy as np
import optax
import pytest

import flowrl
from flowrl import BroadcastWeights, ConfigError, Stream, TrainOneStep, UpdateTargetNetwork
from flowrl.testing import FakeLearner, FakeWorkers, fake_batches
from tests.learning.own_trainer import Reinforce
from tests.learning.test_learner import SPACES, TwoNumbers, climb, paying
from tests.plans.toys import Linear, counters, make_plan


def a2c_with_reinforce():
    plan = make_plan("a2c", env=counters()[0], network=Linear)
    workers = plan.resources["workers"]
    trainer = Reinforce(workers.policy)
    plan = plan.replace("TrainOneStep", TrainOneStep(trainer))
    return plan.replace("BroadcastWeights", BroadcastWeights(trainer, workers)), trainer


def test_a_built_in_plan_runs_on_a_new_trainer_and_resumes_and_exports_it(tmp_path):
    plan, first = a2c_with_reinforce()
    flowrl.train(plan, stop_updates=3, run_dir=tmp_path, progress=False)
    assert (first.updates, np.abs(first.actor).max() > 0) == (3, True)
    assert flowrl.load_policy(tmp_path).updates == 3

    plan, second = a2c_with_reinforce()
    with flowrl.start(plan, run_dir=tmp_path, resume=True) as run:
        assert (second.updates, second.actor.tolist()) == (3, first.actor.tolist())
        results = [next(run) for _ in range(2)]
    assert [(result.updates, result.batch.weights_version) for result in results] == [(4, 3), (5, 4)]


def test_a_trainer_drops_the_batches_of_a_policy_that_it_has_no_learner_for():
    plan = Stream(fake_batches(1, policy="other")) | TrainOneStep(Reinforce(flowrl.Policy(SPACES, Linear)))
    assert flowrl.train(plan, progress=False).report["rows_dropped"] == 8


@pytest.mark.parametrize(
    ("stage", "lacks"), [(UpdateTargetNetwork, "keep_target"), (flowrl.ComputeGradients, "loss_for")]
)
def test_a_stage_says_which_method_a_trainer_lacks(stage, lacks):
    with pytest.raises(flowrl.FlowrlError, match=f"give Reinforce a {lacks}"):
        list(stage(Reinforce(flowrl.Policy(SPACES, Linear)))(fake_batches(1)))


class Counting(flowrl.Resource):
    """It is no `Trainer`, and has only what its plan uses."""

    def __init__(self):
        super().__init__("learner")
        self.policy = FakeLearner().policy
        self.weights_key, self.updates, self.calls = self.policy.weights_key, 0, []

    def train(self, batch):
        self.updates += 1
        return {}, {}

    def weights(self):
        return flowrl.Weights(self.updates, {"w": 0.0}, {})

    def check_batch_shape(self, length, columns):
        self.calls.append(length)

    def keep_target(self, *, every_updates, tau):
        self.calls.append((every_updates, tau))


def test_an_object_with_a_learners_methods_is_trained_and_broadcast():
    learner = Counting()
    workers = FakeWorkers(learner.policy)
    plan = flowrl.ParallelRollouts(workers, fragment_length=4) | flowrl.AsyncGather(max_in_flight=1)
    plan = plan | TrainOneStep(learner) | UpdateTargetNetwork(learner, every_updates=2)
    results = list(plan | BroadcastWeights(learner, workers) | flowrl.Take(6))
    assert (results[-1].updates, results[-1].batch.weights_version > 0) == (6, True)
    assert set(learner.calls) == {4, (2, 1.0)}


def test_an_object_without_them_is_refused():
    with pytest.raises(ConfigError, match="TrainOneStep takes a Learner first, not FakePolicy"):
        TrainOneStep(FakeLearner().policy)


def test_stages_call_the_methods_that_a_subclass_of_learner_overrides():
    class Custom(flowrl.Learner):
        def train(self, batch):
            return {"own": 1.0}, {}

        def weights(self):
            return flowrl.Weights(7, {}, {})

    learner = Custom(flowrl.Policy(SPACES, TwoNumbers), climb, optax.sgd(1.0))
    assert [result.metrics for result in TrainOneStep(learner)([paying([[1]])])] == [{"own": 1}]
    assert learner.weights_for("policy").version == 7
