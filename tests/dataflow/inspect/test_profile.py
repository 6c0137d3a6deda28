"""Inline runs are timed by a clock that only the slow code moves, so a busy machine cannot change a verdict."""

import dataclasses
import itertools
import json
import time

import gymnasium
import numpy as np
import optax
import pytest

import flowrl
from flowrl import (
    Actors,
    AsyncGather,
    Chunk,
    Concurrently,
    Fork,
    Map,
    ParallelCalls,
    Prefetch,
    Stream,
    SyncGather,
    Take,
)
from flowrl.dataflow.inspect.bottleneck import Measured, judge
from flowrl.dataflow.inspect.profile import profile_of
from flowrl.dataflow.plan.step import locate
from flowrl.dataflow.runner.run import Run
from flowrl.dataflow.timing import StageStats


@pytest.fixture
def spend(monkeypatch):
    """A function that makes seconds pass, without waiting for them."""
    spent = [0.0]

    def spend(seconds):
        spent[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: spent[0])
    return spend


def run_and_profile(plan):
    started = time.perf_counter()
    run = Run(plan.stages)
    list(run.results())
    return profile_of(run, elapsed_s=time.perf_counter() - started)


def costing(spend, seconds, name):
    return Map(lambda item: spend(seconds) or item).named(name)


def calls(work, *, count=2, executor="inline", name="actors"):
    class Worker:
        def __init__(self, index):
            self.index = index

        def step(self):
            work()
            return self.index

    return ParallelCalls(Actors(Worker, count=count, executor=executor, name=name), "step")


def rl_plan(spend, slow, *, num_workers=0, slow_s=1.0):
    """Training in which the part named by `slow` takes `slow_s` for each fragment."""

    def cost(part):
        return slow_s if part == slow else slow_s / 100

    class Env(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-1, 1, (1,))
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            spend(cost("env") / 4)
            return np.zeros(1, np.float32), 1.0, False, False, {}

    class Learner(flowrl.Learner):
        def train(self, batch):
            spend(cost("learner"))
            return super().train(batch)

    policy = flowrl.Policy(Env, flowrl.QNetwork, exploration=flowrl.ApexEpsilons())
    workers = flowrl.RolloutWorkers(Env, policy, num_workers=num_workers)
    learner = Learner(policy, flowrl.DQNLoss(), optax.sgd(0.01))
    return (
        flowrl.ParallelRollouts(workers, fragment_length=4)
        | costing(spend, cost("worker operator"), "OnWorker")
        | AsyncGather(max_in_flight=2)
        | costing(spend, cost("driver operator"), "OnDriver")
        | flowrl.TrainOneStep(learner)
        | flowrl.UpdateTargetNetwork(learner)
        | flowrl.BroadcastWeights(learner, workers)
        | Take(6)
    )


CULPRITS = [
    ("env", "ParallelRollouts", "num_workers"),
    ("learner", "TrainOneStep", "epochs"),
    ("worker operator", "OnWorker", "more actors"),
    ("driver operator", "OnDriver", "before the gather"),
]


@pytest.mark.parametrize(("slow", "stage", "setting"), CULPRITS)
def test_it_names_the_slow_part_and_the_setting_inline(spend, slow, stage, setting):
    profile = run_and_profile(rl_plan(spend, slow))
    assert profile.bottleneck == stage
    assert stage in profile.verdict
    assert setting in profile.verdict
    assert profile[stage].item_s == pytest.approx(1.0)
    assert profile.weights_lag == pytest.approx(5 / 6)  # All but the first fragment were asked for one update early.


@pytest.mark.slow
@pytest.mark.parametrize(("slow", "stage", "setting"), CULPRITS)
def test_it_names_the_slow_part_of_training_on_ray(ray, slow, stage, setting):
    profile = run_and_profile(rl_plan(time.sleep, slow, num_workers=1, slow_s=0.5))
    assert (profile.bottleneck, setting in profile.verdict) == (stage, True)


@pytest.mark.slow
def test_it_names_the_slow_stage_on_ray(ray):
    with (source := calls(lambda: None, count=1, executor=ray)).actors:
        for slow in ("OnActor", "OnDriver"):
            on_actor, on_driver = (costing(time.sleep, 0.3 * (name == slow), name) for name in ("OnActor", "OnDriver"))
            profile = run_and_profile(source | on_actor | AsyncGather() | on_driver | Take(5))
            assert profile.bottleneck == slow
            assert profile["OnActor"].runs_on == "actors (1 actor, ray)"
            assert profile["AsyncGather" if slow == "OnActor" else "ParallelCalls"].waiting_s > 0.3


def test_counts_times_and_places_are_exact(spend):
    fork = Fork(a=costing(spend, 0.5, "A"), b=Chunk(4))
    plan = calls(lambda: spend(2)) | fork | SyncGather() | costing(spend, 1, "After") | Take(6)
    profile = run_and_profile(plan)
    assert [stage.name for stage in profile.stages] == plan.stage_names
    rows = {s.name: (s.runs_on, s.items_in, s.items_out, s.own_s, s.first_s, s.queue_depth) for s in profile.stages}
    assert rows["ParallelCalls"] == ("actors (2 actors, inline)", 0, 6, 12, 4, 0)
    assert rows["Fork/a/A"] == ("actors (2 actors, inline)", 6, 6, 3, 1, 0)
    assert rows["Fork/b/Chunk"] == ("actors (2 actors, inline)", 6, 0, 0, 0, 6)
    assert rows["After"] == ("driver", 6, 6, 6, 1, 0)
    assert [profile[name].busy for name in ("ParallelCalls", "A", "After")] == pytest.approx([8 / 15, 2 / 15, 5 / 15])
    assert profile["SyncGather"].waiting_s == 0


def test_inline_actors_share_the_drivers_thread(spend):
    plan = calls(lambda: spend(2), count=4) | SyncGather() | costing(spend, 1, "After") | Take(40)
    profile = run_and_profile(plan)
    assert profile.bottleneck == "ParallelCalls"
    assert "only on Ray" in profile.verdict


def test_calling_an_inline_actor_is_not_billed_for_its_open_requests(spend):
    source = calls(lambda: spend(1), count=1)
    asks = Map(lambda _: source.actors.call(0, "__repr__").result()).named("Asks")
    assert run_and_profile(source | AsyncGather() | asks | Take(6))["Asks"].own_s == 0


def test_a_first_item_that_compiles_is_shown_but_does_not_decide(spend):
    compiles = Map(lambda n: spend(1000 if n == 0 else 0.1)).named("Compiles")
    profile = run_and_profile(Stream(range(5)) | compiles | costing(spend, 1, "Steady"))
    assert profile.bottleneck == "Steady"
    assert profile["Compiles"].first_s == 1000


def test_one_item_is_too_few_for_a_verdict(spend):
    profile = run_and_profile(Stream(itertools.count()) | costing(spend, 1, "Only") | Take(1))
    assert profile.bottleneck is None
    assert "Too few items" in profile.verdict


def test_a_branch_that_its_schedule_holds_back_is_not_blamed(spend):
    held = calls(lambda: spend(0.1), name="held") | AsyncGather()
    slow = calls(lambda: None, name="free") | AsyncGather() | costing(spend, 5, "Slow")
    profile = run_and_profile(Concurrently(held=held, slow=slow, schedule=flowrl.RoundRobin()) | Take(20))
    assert profile.bottleneck == "slow/Slow"


def test_stages_before_a_prefetch_run_on_its_thread():
    profile = run_and_profile(Stream(range(4)) | costing(time.sleep, 0.2, "Load") | Prefetch() | Map(str))
    assert [stage.runs_on for stage in profile.stages] == ["thread of Prefetch"] * 2 + ["driver"] * 2
    assert profile.bottleneck == "Load"
    assert profile["Prefetch"].waiting_s > 0.2


def test_a_yielded_device_array_is_billed_to_the_stage_that_made_it(spend):
    class Pending:
        left_s = 3.0

        def block_until_ready(self):
            spend(self.left_s)
            self.left_s = 0.0

    plan = Stream(range(3)) | Map(lambda _: Pending()).named("Starts") | Map(Pending.block_until_ready).named("Reads")
    profile = run_and_profile(plan)
    assert (profile["Starts"].own_s, profile["Reads"].own_s) == (9, 0)


def verdict_for(gather, *, on_actors_s, on_driver_s, elapsed_s):
    """Judges four remote actors, and three driver stages that each cost about `on_driver_s`."""
    plan = calls(None, count=4, executor="ray") | gather | Map(str) | Map(str) | Map(str)
    seconds = [on_actors_s, 0, on_driver_s, on_driver_s + 1, on_driver_s]
    stages = [
        Measured(site=site, stats=StageStats(1000, 1000, own_s), thread="driver")
        for site, own_s in zip(locate(plan.stages), seconds, strict=True)
    ]
    stages[0].remote, stages[0].lockstep, stages[1].replies = True, isinstance(gather, SyncGather), 1000
    return judge(stages, elapsed_s)


def test_remote_actors_divide_their_work():
    assert verdict_for(AsyncGather(), on_actors_s=200, on_driver_s=30, elapsed_s=100)[0] == "Map_2"
    assert verdict_for(AsyncGather(), on_actors_s=396, on_driver_s=30, elapsed_s=100)[0] == "ParallelCalls"


def test_under_a_sync_gather_the_costliest_stage_of_either_side_is_named():
    name, verdict = verdict_for(SyncGather(), on_actors_s=200, on_driver_s=30, elapsed_s=141)
    assert name == "ParallelCalls"
    assert "35% of the time of each actor" in verdict


def test_the_gather_is_named_when_no_stage_explains_the_time():
    name, verdict = verdict_for(AsyncGather(), on_actors_s=20, on_driver_s=1, elapsed_s=100)
    assert name == "AsyncGather"
    assert "max_in_flight" in verdict


def test_a_snapshot_is_frozen_and_survives_json(spend):
    with Run((Stream(range(9)) | costing(spend, 1, "Work")).stages) as run:
        run.advance()
        early = profile_of(run)
        while not run.done:
            run.advance()
    assert (early["Work"].items_out, profile_of(run)["Work"].items_out) == (1, 9)
    with pytest.raises(dataclasses.FrozenInstanceError):
        early.verdict = ""
    assert json.loads(json.dumps(early.to_dict(), allow_nan=False)) == early.to_dict()


def test_the_table_fits_100_columns_and_marks_the_bottleneck(spend):
    profile = run_and_profile(Stream(range(3)) | costing(spend, 1e7, "Long" * 40 + "End"))
    lines = str(profile).splitlines()
    assert max(map(len, lines)) <= 100
    assert any(line.startswith("> ...") and "End" in line for line in lines)
    assert "JAX" in str(profile)


def test_a_verdict_says_when_the_stages_explain_less_than_half_of_the_time():
    site = next(iter(locate((flowrl.Stream([]) | flowrl.Map(str)).stages)))
    measured = [Measured(site=site, stats=StageStats(10, 10, 30.0, 0.0), thread="driver")]
    assert judge(measured, steady_s=100)[1].endswith("take only 30%, so a longer run may name another.")
    assert "only" not in judge(measured, steady_s=50)[1]
