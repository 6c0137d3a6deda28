import functools
import pickle
import threading

import pytest

import flowrl
from flowrl import (
    AsyncGather,
    BroadcastWeights,
    Concurrently,
    Fork,
    Map,
    Operator,
    ParallelRollouts,
    Prefetch,
    RoundRobin,
    Stream,
    SyncGather,
    Take,
    Tap,
    TrainOneStep,
    WiringError,
)
from flowrl.testing import FakeLearner, FakeWorkers
from tests.dataflow.parts import Logged, Numbered, Uses, group

STARTED = []
WITNESS = Logged("witness", STARTED)
LEARNER = FakeLearner()
WORKERS = FakeWorkers(LEARNER.policy)
ROLLOUTS = ParallelRollouts(WORKERS, fragment_length=4)
TRAIN, BROADCAST = TrainOneStep(LEARNER), BroadcastWeights(LEARNER, WORKERS)
PLAN = ROLLOUTS | AsyncGather() | Uses(WITNESS) | TRAIN | BROADCAST | Take(1)
STRAY = Logged("stray", STARTED)

MISTAKES = {
    "ParallelRollouts: no gather .* add . SyncGather": PLAN.remove("AsyncGather"),
    "a/ParallelRollouts: no gather": Concurrently(a=ROLLOUTS, b=PLAN),
    "SyncGather: its input is already on the driver; remove": PLAN.insert_after("AsyncGather", SyncGather()),
    "TrainOneStep_2: it runs on the driver only.*move it after the gather": PLAN.insert_before("AsyncGather", TRAIN),
    "Fork/a/TrainOneStep: it runs on the driver only": PLAN.insert_before("AsyncGather", Fork(a=TRAIN)),
    "Uses_2: .*'stray' lives on the driver.*handle": PLAN.insert_before("AsyncGather", Uses(STRAY)),
    "Tap: it uses the resource 'stray' without declaring it": PLAN | Tap(lambda _: STRAY.log),
    "Map: it uses the resource 'stray' without declaring": PLAN | Map(STRAY.receive),
    "Map: it uses the resource 'stray' without": PLAN | Map(functools.partial(print, STRAY)),
    "Map: it uses the resource 'learner' without": PLAN.insert_before("AsyncGather", Map(lambda _: LEARNER.w)),
    "BroadcastWeights: nothing in this plan trains learner.*add TrainOneStep": PLAN.remove("TrainOneStep"),
    "two resources are named 'witness'": PLAN | Uses(Logged("witness", STARTED)),
    "RoundRobin: there is no branch 'trian'; did you mean 'train'": Concurrently(
        train=PLAN, schedule=RoundRobin(trian=2)
    ),
    "Prefetch: it runs on the driver only": PLAN.insert_before("AsyncGather", Prefetch()),
    "Prefetch: .*next round of SyncGather.*use AsyncGather": PLAN.replace("AsyncGather", SyncGather()) | Prefetch(),
    "Prefetch: TrainOneStep and BroadcastWeights .* two threads": PLAN.insert_after("TrainOneStep", Prefetch()),
    "Fork/a/Prefetch: a Fork's branches hold only": (PLAN | Fork(a=Map(str))).insert_after("a/Map", Prefetch()),
    "Numbered: a stream begins with its one source": PLAN.insert_after("Uses", Numbered(group())),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_with_its_stage_and_remedy_before_anything_starts(message):
    STARTED.clear()
    with pytest.raises(WiringError, match=f"^{message}"):
        next(iter(MISTAKES[message]))
    assert STARTED == []


def test_the_plan_that_the_mistakes_are_made_in_is_sound():
    plan = PLAN.insert_before("TrainOneStep", Prefetch()) | Map(lambda _: LEARNER.updates)
    assert list(plan) == [1]


def test_a_stage_that_cannot_be_sent_to_actors_is_named():
    stage = Uses()
    stage.lock = threading.Lock()
    with pytest.raises(WiringError, match=r"Uses: these stages cannot be sent to actors .* setup\(\)"):
        list(Numbered(group()) | stage | SyncGather())


@pytest.mark.parametrize(
    "build", [lambda: Stream(3), lambda: Stream([1]) | abs, Concurrently, lambda: Concurrently(a=[1], schedule="fair")]
)
def test_what_cannot_be_a_plan_is_refused_as_it_is_built(build):
    with pytest.raises(WiringError):
        build()


def test_an_attribute_with_the_name_of_a_global_resource_is_not_a_use_of_it():
    class Declares(Operator):
        def __init__(self, learner):
            self.LEARNER = learner

        def process(self, item):
            self.context.weights(self.LEARNER)
            yield item

    assert len(list(PLAN.insert_before("AsyncGather", Declares(LEARNER)))) == 1


def test_a_resource_used_inside_a_comprehension_is_found():
    with pytest.raises(WiringError, match="'stray' without declaring it"):
        (PLAN | Map(lambda item: [STRAY.name for _ in item])).check()


def test_a_chain_cannot_take_one_name():
    with pytest.raises(WiringError, match="name each"):
        (Map(str) | Map(len)).named("both")


def test_the_runs_own_executor_decides_which_actors_can_reach_a_buffer():
    def storing(executor):
        rollouts = ParallelRollouts(FakeWorkers(executor=executor), fragment_length=4)
        return rollouts | Take(1) | flowrl.StoreToReplay(flowrl.ReplayBuffer(100)) | SyncGather()

    with pytest.raises(WiringError, match="cannot reach a buffer in the driver"):
        flowrl.start(storing("inline"), executor="ray")
    list(flowrl.start(plan := storing("ray"), executor="inline"))
    assert plan.resources["replay"].stored_rows == [16]
    with pytest.raises(WiringError, match="cannot reach a buffer in the driver"):
        plan.check()


def test_an_inline_actor_is_never_copied_to_another_process():
    with flowrl.ReplayBuffer(100) as replay, pytest.raises(TypeError, match=r"replay\[0\] runs inline"):
        pickle.dumps(replay.handle())
