import itertools
import re

import pytest

from flowrl import (
    Actors,
    AsyncGather,
    BroadcastWeights,
    Concurrently,
    ConfigError,
    Map,
    NStepReturns,
    Operator,
    ParallelCalls,
    ParallelRollouts,
    Shuffle,
    Stream,
    SyncGather,
    Take,
    TrainOneStep,
)
from flowrl.testing import FakeLearner, FakeWorkers, explore, orders, run_plan


def rollouts(workers=None):
    return ParallelRollouts(workers or FakeWorkers(num_workers=3), fragment_length=4)


WHO = Map(lambda batch: batch.origins[0].worker)
LIFE = Map(lambda batch: batch.origins[0][:2])


class LabelsByTurn(Operator):
    """Wrongly assumes that three workers take turns."""

    turn = -1

    def process(self, item):
        self.turn += 1
        yield self.turn % 3, item.origins[0].worker


@pytest.mark.parametrize("max_in_flight", [1, 3])
def test_every_scripted_order_is_followed(max_in_flight):
    plan = rollouts() | AsyncGather(max_in_flight) | WHO | Take(3)
    for order in itertools.product(range(3), repeat=3):
        assert run_plan(plan, order=order) == list(order)


def test_a_script_names_actors_across_groups():
    cats, mice = FakeWorkers(name="cats"), Actors(lambda index: "mouse", count=1, name="mice")
    plan = Concurrently(a=rollouts(cats) | AsyncGather() | WHO, b=ParallelCalls(mice, "upper") | AsyncGather())
    assert run_plan(plan | Take(4), order=["mice[0]", "cats[1]", "mice[0]", "cats[0]"]) == ["MOUSE", 1, "MOUSE", 0]
    with pytest.raises(ConfigError, match="one group of actors"):
        run_plan(plan, order=[0])
    with pytest.raises(ConfigError, match=r"did you mean 'cats\[1\]'"):
        run_plan(plan, order=["cat[1]"])


def test_a_script_can_kill_a_worker():
    plan = rollouts() | AsyncGather() | LIFE | Take(4)
    assert run_plan(plan, order=[1, "kill workers[1]", 1, 0, 1]) == [(1, 0), (1, 1), (0, 0), (1, 1)]


def test_an_order_that_the_plan_cannot_have_is_refused():
    with pytest.raises(ConfigError, match=r"order\[1\] is workers\[0\].*only workers\[1\], workers\[2\]"):
        run_plan(rollouts() | SyncGather() | Take(6), order=[0, 0])


def test_the_seed_changes_the_order_but_not_the_stages_seeds():
    plan = rollouts() | AsyncGather() | WHO | Take(12)
    assert run_plan(plan, seed=1) == run_plan(plan, seed=1) != run_plan(plan, seed=2)
    shuffled = Stream(range(20)) | Shuffle(20)
    assert run_plan(shuffled, seed=1) == run_plan(shuffled, seed=2)


def test_an_order_dependent_operator_is_caught_with_no_check_given():
    explore(rollouts() | Take(3) | SyncGather() | LabelsByTurn(), runs=10)
    explore(rollouts() | Take(3) | AsyncGather() | NStepReturns(2, 0.9), runs=10)
    with pytest.raises(AssertionError, match="results depend on the arrival order"):
        explore(rollouts() | Take(3) | AsyncGather() | LabelsByTurn())


def test_the_failing_seed_repeats_the_failure():
    seen = []

    def no_worker_has_a_third_life(results):
        seen.append(results)
        return all(restart < 2 for _, restart in results)

    plan = rollouts() | AsyncGather() | LIFE | Take(12)
    explore(plan, no_worker_has_a_third_life, runs=5)
    with pytest.raises(AssertionError, match=r"(?s)the check returned False.*What arrived: workers") as caught:
        explore(plan, no_worker_has_a_third_life, fault_rate=0.1)
    assert eval(re.search("To repeat it: (.*)", str(caught.value))[1]) == seen[-1]


def test_a_plan_that_raises_under_some_order_is_caught():
    plan = rollouts() | AsyncGather() | Take(1) | WHO | Map(lambda worker: 1 / (worker - 2))
    with pytest.raises(AssertionError, match=r"under seed \d+: Map_2 failed: ZeroDivisionError"):
        explore(plan, lambda results: True)


def test_faults_of_every_kind_happen_and_the_plan_carries_on(caplog):
    learner = FakeLearner()
    workers = FakeWorkers(learner.policy, num_workers=3)
    plan = rollouts(workers) | AsyncGather() | TrainOneStep(learner) | BroadcastWeights(learner, workers) | Take(40)
    explore(plan, lambda results: learner.updates == 40 and workers.restarts > 0, runs=10, fault_rate=0.4)
    assert not caplog.records
    arrivals = orders._arrivals(plan, 0, (), 0.4)
    orders._run(plan, arrivals)
    kinds = {event.partition(" ")[2] for event in arrivals.history}
    assert kinds == {"", "dies", "dies before replying", "hangs", "times out"}


def test_faults_stop_at_a_groups_max_restarts_instead_of_failing_the_plan():
    actors = Actors(int, count=2, max_restarts=3)
    plan = ParallelCalls(actors, "bit_length") | AsyncGather() | Take(200)
    explore(plan, lambda results: actors.restarts == 3, runs=5, fault_rate=0.3)


def test_an_endless_plan_is_stopped(monkeypatch):
    monkeypatch.setattr(orders, "MAX_RESULTS", 10)
    workers = FakeWorkers()
    with pytest.raises(ConfigError, match=r"add \| Take"):
        run_plan(rollouts(workers) | AsyncGather())
    assert not workers.running
