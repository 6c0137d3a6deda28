"""What every `Trainer` must do."""

import pytest

import flowrl
from flowrl import SyncGather, Take, Trainer, TrainOneStep
from flowrl.dataflow.resource import with_dependencies
from flowrl.learning.single_trainer import as_trainer
from flowrl.testing import FakeLearner
from tests.learning.test_learner import make, numbers, paying

NAME = "policy"
BATCH = paying([[1, 1]])

TRAINERS = {
    "Learner": make,
    "PolicyStore": lambda: flowrl.PolicyStore(make()),
    "LearnerActors": lambda: flowrl.LearnerActors(flowrl.PolicyStore(make()), 16, executor="inline"),
    "FakeLearner": FakeLearner,
    "LearnerGroup inline": lambda: flowrl.LearnerGroup(make(), num_learners=2, executor="inline"),
}
ON_RAY = {"LearnerGroup": lambda: flowrl.LearnerGroup(make(), num_learners=2)}


@pytest.fixture(params=[*TRAINERS, *(pytest.param(name, marks=pytest.mark.slow) for name in ON_RAY)])
def make_trainer(request):
    if request.param in ON_RAY:
        request.getfixturevalue("ray")
    return (TRAINERS | ON_RAY)[request.param]


@pytest.fixture
def trainer(make_trainer):
    with make_trainer() as running:
        yield running


def training(trainer):
    """A plan that makes one update for each result, on rewards of 1."""
    if not trainer.trains_on_actors:
        return flowrl.Stream([BATCH] * 9) | TrainOneStep(trainer)
    return flowrl.Concurrently(
        store=flowrl.Stream([BATCH]) | flowrl.StoreToReplay(trainer),
        train=flowrl.Replay(trainer, batch_size=2) | TrainOneStep(trainer) | SyncGather(),
    )


class Worker:
    def __init__(self, index):
        pass

    def batch(self):
        return BATCH


class GradientsThere(flowrl.Operator):
    def __init__(self, trainer):
        self.trainer = trainer

    def process(self, item):
        loss, weights = as_trainer(self.trainer).loss_for(NAME, self.context)
        yield loss.gradients(weights, item)


def test_updates_are_counted_and_change_new_snapshots_only(trainer):
    before = trainer.weights_for(NAME)
    first = numbers(before.params)
    results = list(training(trainer) | Take(2))
    after = trainer.weights_for(NAME)
    assert [(result.policy, result.updates) for result in results] == [(NAME, 1), (NAME, 2)]
    assert all("loss" in result.metrics for result in results)
    assert (trainer.updates, before.version, after.version) == (2, 0, 2)
    assert numbers(before.params) == first != numbers(after.params)


def test_the_moves_of_its_target_are_counted(trainer):
    plan = training(trainer) | flowrl.UpdateTargetNetwork(trainer, every_updates=2) | Take(5)
    assert flowrl.train(plan, progress=False).report["target_updates"] == 2


def test_its_loss_is_the_same_on_the_driver_and_on_workers_that_it_has_sent_its_weights(trainer):
    list(training(trainer) | Take(1))
    (here,) = GradientsThere(trainer)([BATCH])
    with flowrl.Actors(Worker, count=1, executor="inline") as workers:
        trainer.send_weights(workers)
        held = trainer.policy if trainer.trains_on_actors else trainer
        (there,) = flowrl.ParallelCalls(workers, "batch") | GradientsThere(held) | SyncGather() | Take(1)
    assert (here.weights_version, here.rows) == (there.weights_version, there.rows) == (1, 2)
    assert numbers(here.values["main"]) == numbers(there.values["main"])


def test_exactly_one_resource_offers_each_policy_for_export(trainer):
    trainers = [resource for resource in with_dependencies([trainer]) if isinstance(resource, Trainer)]
    assert [(name, one.policy) for one in trainers for name in one.named_policies()] == [(NAME, trainer.policy)]


def test_it_takes_the_shape_of_a_batch_that_it_can_train_on(make_trainer):
    make_trainer().check_batch_shape(BATCH.length, BATCH.columns)


def test_a_resumed_run_goes_on_from_its_weights_and_updates(make_trainer, tmp_path):
    first, second = make_trainer(), make_trainer()
    with flowrl.start(training(first), run_dir=tmp_path) as run:
        next(run), next(run)
        run.save()
        saved = numbers(first.weights_for(NAME).params)
    with flowrl.start(training(second), run_dir=tmp_path, resume=True) as run:
        assert (second.updates, numbers(second.weights_for(NAME).params)) == (2, saved)
        assert next(run).updates == 3
