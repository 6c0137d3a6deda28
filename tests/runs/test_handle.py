import gc
import itertools
import json
import signal
import subprocess
import sys
import time

import pytest

from flowrl import (
    Actors,
    AsyncGather,
    Chunk,
    ConfigError,
    FlowrlError,
    Map,
    Operator,
    ParallelCalls,
    Resource,
    StageError,
    Stream,
    SyncGather,
    Tap,
    WiringError,
)
from flowrl.runs.handle import start


class Counter:
    def __init__(self, index):
        self.numbers = itertools.count(100 * index)

    def step(self):
        return next(self.numbers)


class Uses(Operator):
    def __init__(self, resource):
        self.resource = resource

    def process(self, item):
        self.context.count("env_steps", 10)
        self.context.log("item", item)
        yield item


def counters():
    return ParallelCalls(Actors(Counter, count=2, executor="inline"), "step")


def interrupt_at(wanted, times=1):
    return Tap(lambda item: [signal.raise_signal(signal.SIGINT) for _ in range(times * (item == wanted))])


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit it as ignored.
    yield
    signal.signal(signal.SIGINT, before)


def test_leaving_a_loop_pauses_the_run_and_its_end_closes_it():
    resource = Resource("thing")
    run = start(Stream(range(4)) | Uses(resource))
    for _ in run:
        break
    assert run.resources == {"thing": resource}
    assert resource.running
    assert list(run) == [1, 2, 3]
    assert (run.closed, resource.running, list(run)) == (True, False, [])


def test_it_reports_and_describes_itself():
    with start(Stream(range(9)) | Uses(Resource("thing"))) as run:
        assert [next(run), next(run)] == [0, 1]
        assert (run.report()["env_steps"], run.report()["item"]) == (20, 0.5)
        assert run.profile()["Uses"].items_out == 2
        assert "Source waits for" in run.waiting()
        assert repr(run).startswith("<RunHandle open: results=2, env_steps=20")
    with pytest.raises(FlowrlError, match="is closed"):
        next(run)


def test_pauses_between_results_are_not_profiled(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    with start(Stream(range(9)) | Tap(lambda _: now.append(now[-1] + 1))) as run:
        next(run)
        now.append(100.0)
        next(run)
        assert run.profile().elapsed_s == 2


def test_it_shows_a_stages_last_item():
    with start(counters() | Map(str) | SyncGather() | Chunk(2) | Map(len)) as run:
        with pytest.raises(FlowrlError, match="nothing so far"):
            run.last("Chunk")
        next(run)
        assert (run.last("Map"), run.last("Chunk"), run.last("Map_2")) == ("100", ["0", "100"], 2)
        with pytest.raises(WiringError, match="did you mean 'Chunk'"):
            run.last("Chunks")


def test_the_remedy_for_items_that_stay_on_actors_works():
    plan, seen = counters() | Map(str) | SyncGather(), []
    with start(plan) as run, pytest.raises(ConfigError, match=r"insert_after\('ParallelCalls', Tap\(seen.append\)\)"):
        run.last("ParallelCalls")
    with start(plan.insert_after("ParallelCalls", Tap(seen.append)), executor="inline") as run:
        next(run)
    assert sorted(seen) == [0, 100]


@pytest.mark.parametrize(("stage", "item"), [("ParallelCalls", 2), ("AsyncGather", 101), ("AsyncGather", 0)])
@pytest.mark.parametrize("size", [1, 3])
def test_an_interrupt_loses_and_repeats_no_item(stage, item, size):
    plan = counters() | AsyncGather() | Chunk(size)
    with start(plan, seed=1) as run:
        expected = list(itertools.islice(run, 12))
    results, interrupts = [], 0
    with start(plan.insert_after(stage, interrupt_at(item)), seed=1) as run:
        while len(results) < 12:
            try:
                results.append(next(run))
            except KeyboardInterrupt:
                interrupts += 1
    assert (results, interrupts) == (expected, 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_interrupt_closes_the_run_instead_of_losing_an_item():
    run = start(Stream(range(5)) | interrupt_at(1, times=2))
    with pytest.raises(KeyboardInterrupt):
        list(run)
    with pytest.raises(FlowrlError, match="closed after KeyboardInterrupt"):
        next(run)


def test_a_failed_run_closes_and_can_be_inspected(tmp_path):
    plan = counters() | SyncGather() | Map(lambda n: 1 / (n - 101))
    run = start(plan, trace=tmp_path / "trace.json")
    with pytest.raises(StageError, match="Map failed"):
        list(run)
    assert not plan.resources["actors"].running
    assert (run.last("SyncGather"), run.profile()["Map"].items_out, run.report()["restarts"]) == (101, 3, 0)
    assert "SyncGather waits for" in run.waiting()
    assert "Map" in {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())}
    with pytest.raises(FlowrlError, match="closed after StageError"):
        next(run)


def test_a_dropped_handle_closes_its_run():
    resource = Resource("thing")
    run = start(Stream(range(4)) | Uses(resource))
    next(run)
    del run
    gc.collect()
    assert not resource.running


def test_starting_a_plan_that_is_still_open_warns(caplog):
    plan = Stream(range(4)) | Uses(Resource("thing"))
    start(plan).close()
    with start(plan):
        assert not caplog.text
        start(plan).close()
    assert "still open" in caplog.text


def test_a_bad_trace_path_starts_nothing(tmp_path):
    class Untouchable(Resource):
        def start(self):
            pytest.fail("it was started")

    with pytest.raises(ConfigError, match="cannot write the trace"):
        start(Stream([1]) | Uses(Untouchable("thing")), trace=tmp_path / "no" / "trace.json")


NOTEBOOK = """
import os, signal
import gymnasium, numpy as np
import flowrl
from flowrl.runs.handle import start

class Env(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    steps = 0
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}
    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), float(self.steps), False, False, {}

class Network(flowrl.ActorCritic):
    pass

class Summary(flowrl.Operator):
    def process(self, batch):
        yield int(batch.reward.sum()), os.getpid()

class Witness(flowrl.Resource):
    def close(self):
        print("closed at exit")

class CtrlC(flowrl.Operator):
    def __init__(self):
        self.witness = Witness("witness")
    def process(self, item):
        if item[0] == 2:
            os.killpg(0, signal.SIGINT)  # As a terminal and Jupyter do: to this script and all that it started.
        yield item

signal.signal(signal.SIGINT, signal.default_int_handler)
workers = flowrl.RolloutWorkers(Env, flowrl.Policy(Env, Network), num_workers=1)
run = start(flowrl.ParallelRollouts(workers, fragment_length=1) | Summary() | flowrl.AsyncGather() | CtrlC())
items = []
while len(items) < 6:
    try:
        items.append(next(run))
    except KeyboardInterrupt:
        print("interrupted")
print([reward for reward, pid in items if pid != os.getpid()], workers.restarts)
"""


@pytest.mark.slow
def test_classes_of_main_reach_ray_workers_which_survive_ctrl_c_and_close_at_exit(tmp_path):
    command = [sys.executable, "-c", NOTEBOOK]  # With no file behind it, as in a notebook.
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, start_new_session=True, timeout=200)
    assert done.stdout.splitlines() == ["interrupted", "[1, 2, 3, 4, 5, 6] 0", "closed at exit"], done.stderr
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
