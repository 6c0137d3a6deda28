import random
import subprocess
import sys
import threading

import pytest

from flowrl import Chunk, ConfigError, Fork, Map, Operator, Resource, Shuffle, StageError, Take, TrainOneStep
from flowrl.testing import FakeLearner, check_operator, fake_batches


class RunningTotal(Operator):
    def __init__(self):
        self.total = 0

    def process(self, item):
        self.total += item
        yield self.total

    def get_state(self):
        return {"total": self.total}

    def set_state(self, state):
        self.total = state["total"]


class SavesNothing(RunningTotal):
    def get_state(self):
        return None


class RestoresNothing(RunningTotal):
    def set_state(self, state):
        pass


class RestoresWrongKey(RunningTotal):
    def set_state(self, state):
        self.total = state["sum"]


class SavesAnObject(RunningTotal):
    def get_state(self):
        return {"total": self.total, "generator": random.Random(0)}


class CountsUnsaved(Operator):
    seen = 0

    def process(self, item):
        self.seen += 1
        self.context.count("repeats", self.seen > 1)
        yield item


class Appends(Operator):
    def process(self, item):
        item.append(0)
        yield len(item)


class ClipsInPlace(Operator):
    def process(self, item):
        item.reward[item.reward > 1] = 1
        yield item


class ReusesItsList(Operator):
    def setup(self, context):
        self.out = []

    def process(self, item):
        self.out[:] = [item]
        yield self.out


class Unseeded(Operator):
    def process(self, item):
        yield random.SystemRandom().random()


class PairsWithoutFlush(Operator):
    def __init__(self):
        self.waiting = []

    def process(self, item):
        self.waiting.append(item)
        if len(self.waiting) == 2:
            yield sum(self.waiting)
            self.waiting = []

    def get_state(self):
        return list(self.waiting)

    def set_state(self, state):
        self.waiting = state


class DropsOddOneOut(PairsWithoutFlush):
    def flush(self):
        self.waiting = []
        return ()


class FlushesButKeeps(Chunk):
    def flush(self):
        yield list(self._items)


class HoldsALock(Operator):
    def __init__(self):
        lock = threading.Lock()
        self.locked = lambda: lock.locked()

    def process(self, item):
        yield self.locked()


class ReadsTheLearner(Operator):
    def __init__(self, learner):
        self.learner = learner

    def process(self, item):
        yield self.learner.weights().version


class UsesDriverResource(Operator):
    def __init__(self):
        self.log = Resource("log")

    def process(self, item):
        yield item


@pytest.mark.parametrize(
    ("operator", "items", "message"),
    [
        (SavesNothing(), [1, 2], r"(?s)saved and restored.*outputs\[1\] is 2 instead of 3.*get_state"),
        (RestoresNothing(), [1, 2], r"(?s)saved and restored.*set_state"),
        (RestoresWrongKey(), [1, 2], r"fails after it is saved and restored.*set_state.*KeyError"),
        (SavesAnObject(), [1], r"cannot store: state\['generator'\] is a Random"),
        (CountsUnsaved(), [1, 2], r"counters\['repeats'\] is 0 instead of 1"),
        (Appends(), [[1]], r"(?s)changes its input: items\[0\].*change a copy"),
        (ClipsInPlace(), fake_batches(1), r"(?s)writes to its input.*batch.replace"),
        (ReusesItsList(), [1, 2], r"changes an item after yielding it: outputs\[0\]\[0\] is 2 instead of 1"),
        (Unseeded(), [1], r"(?s)second run.*context.seed"),
        (PairsWithoutFlush(), [1, 2, 3, 4], r"(?s)still holds items back.*after 1 of them.*yield them in flush"),
        (Map(abs) | FlushesButKeeps(3), [1, 2, 3], r"^FlushesButKeeps still holds items back"),
        (HoldsALock(), [1], r"(?s)cannot run on a worker.*lock.*setup\(\)"),
        (Map(lambda n: threading.Lock()), [1], "cannot run on a worker"),
        (ReadsTheLearner(FakeLearner()), [1], r"cannot run on a worker.*context.weights"),
        (UsesDriverResource(), [1], r"(?s)lives on the driver.*driver_only"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, Operator) else "",
)
def test_each_kind_of_mistake_is_named_with_its_remedy(operator, items, message):
    with pytest.raises(AssertionError, match=message):
        check_operator(operator, items)


def test_sound_operators_pass_and_give_their_outputs():
    assert check_operator(RunningTotal(), [1, 2, 3]) == [1, 3, 6]
    assert check_operator(DropsOddOneOut(), [1, 2, 3]) == [3]
    assert check_operator(Map(lambda n: float("nan")) | Map(str), [1]) == ["nan"]


def test_chains_and_forks_are_saved_stage_by_stage():
    fork = Fork(early=Chunk(2) | Take(1), late=Shuffle(3) | RunningTotal() | Chunk(9))
    early, late = check_operator(fork, range(5))
    assert (early, late[-1]) == ([0, 1], 10)
    with pytest.raises(AssertionError, match="saved and restored"):
        check_operator(Fork(good=RunningTotal(), bad=SavesNothing()), [1, 2])


def test_a_driver_only_operator_need_not_reach_a_worker():
    operator = UsesDriverResource()
    operator.driver_only = True
    assert check_operator(operator, [1]) == [1]


def test_the_callers_items_are_safe_from_an_operator_that_changes_them():
    items = [[1]]
    with pytest.raises(AssertionError):
        check_operator(Appends(), items)
    assert items == [[1]]


def test_a_plain_error_comes_as_it_would_in_a_plan():
    with pytest.raises(StageError, match="Map failed: ZeroDivisionError"):
        check_operator(Map(lambda n: 1 / n), [0])


def test_trials_that_would_prove_nothing_are_refused():
    with pytest.raises(ConfigError, match="needs some items"):
        check_operator(Chunk(2), [])
    with FakeLearner() as learner, pytest.raises(ConfigError, match="outside the with block"):
        check_operator(TrainOneStep(learner), fake_batches(1))


def test_testing_operators_and_fake_plans_loads_no_heavy_library_and_takes_under_a_second():
    script = """
import sys, time
import flowrl.ops.batches, flowrl.ops.gradients
from flowrl import AsyncGather, ConcatBatches, ParallelRollouts, Take, TrainOneStep
from flowrl.testing import FakeLearner, FakeWorkers, check_operator, explore, fake_batches

assert len(list(ConcatBatches(rows=16)(fake_batches(4)))) == 2
assert len(check_operator(ConcatBatches(rows=16), fake_batches(4))) == 2
assert time.thread_time() < 1, "this process's work so far, with Python's start and every import"
learner = FakeLearner()
rollouts = ParallelRollouts(FakeWorkers(learner.policy), fragment_length=4)
explore(rollouts | AsyncGather() | TrainOneStep(learner) | Take(3), runs=2, fault_rate=0.2)
print(sorted({"ray", "jax", "jaxlib", "flax", "optax", "gymnasium", "orbax"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr
