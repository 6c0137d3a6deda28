import collections
import os
import time

import numpy as np
import pytest

import flowrl
from flowrl import (
    Actors,
    Aggregate,
    AsyncGather,
    BroadcastWeights,
    Chunk,
    ConcatBatches,
    Concurrently,
    ConfigError,
    Fork,
    Map,
    Operator,
    ParallelCalls,
    ParallelRollouts,
    Replay,
    ReplayBuffer,
    ReplayRatio,
    StageError,
    StoreToReplay,
    SyncGather,
    Take,
    Tap,
    TrainOneStep,
    WiringError,
)
from flowrl.dataflow.actors.host import ActorHost
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.dataflow.inspect.bottleneck import Measured, judge
from flowrl.dataflow.plan.step import locate
from flowrl.dataflow.runner.run import Run
from flowrl.dataflow.timing import StageStats
from flowrl.testing import FakeLearner, FakeWorkers, explore, run_plan
from tests.dataflow.parts import Numbered, group


def aggregated(workers, lengths=None, *, count=2):
    return Numbered(workers, lengths) | Aggregate(workers, count=count)


def training(num_workers=6, max_in_flight=2):
    learner = FakeLearner()
    workers = FakeWorkers(learner.policy, num_workers=num_workers, envs_per_worker=2)
    return (
        ParallelRollouts(workers, fragment_length=4)
        | Aggregate(workers, count=2)
        | ConcatBatches(rows=8 * num_workers // 2)
        | AsyncGather(max_in_flight)
        | TrainOneStep(learner)
        | BroadcastWeights(learner, workers)
    )


def test_every_item_arrives_once_in_its_workers_order_and_the_aggregators_are_flushed():
    lengths = [3, 0, 5, 1, 2]

    def check(chunks):
        items = [item for chunk in chunks for item in chunk]
        for worker, length in enumerate(lengths):
            assert [n for shard, n in items if shard == worker] == list(range(length))
        assert all(len({shard % 2 for shard, _ in chunk}) == 1 for chunk in chunks)

    explore(aggregated(group(5), lengths) | Chunk(3) | AsyncGather(), check, runs=10)


def test_the_driver_gets_one_reply_for_each_round_of_many_workers():
    with Run((aggregated(group(16)) | AsyncGather(1) | Take(80)).stages) as run:
        while not run.done:
            run.advance()
        assert [running.delivered for running in run.assembly.sources] == [10]


def test_a_stage_that_finishes_on_the_aggregators_ends_the_stream():
    assert sorted(aggregated(group(4)) | Take(3) | AsyncGather()) == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (3, 0)]


def test_steps_and_episodes_are_counted_once_and_a_drain_leaves_nothing_in_flight():
    plan = training()
    with Run(plan.stages) as run:
        while run.telemetry.counters.get("updates", 0) < 30:
            run.advance()
        with run.drained(10.0):
            counters = dict(run.telemetry.counters)
            assert not any(member.ref.has_work for name in ("workers", "aggregators") for member in members(plan, name))
    with flowrl.start(plan) as run:
        results = [next(run) for _ in range(30)]
        report = run.report()
    assert counters["env_steps"] == counters["trained_rows"]
    assert report["env_steps"] == sum(result.batch.env_steps for result in results)
    assert report["episodes"] == sum(len(result.episodes) for result in results) > 0


def members(plan, name):
    return plan.resources[name].members


@pytest.mark.parametrize("max_in_flight", [1, 3])
def test_weights_are_at_most_max_in_flight_of_a_workers_own_requests_old_whoever_is_lost(max_in_flight):
    def check(results):
        trained = collections.defaultdict(list)
        for result in results:
            for origin in result.batch.origins:
                earlier = trained[origin.worker]
                if len(earlier) >= max_in_flight:
                    assert origin.weights_version >= earlier[-max_in_flight]
                earlier.append(result.updates)
        assert len(trained) == 6

    plan = training(max_in_flight=max_in_flight).remove("ConcatBatches") | Take(90)
    explore(plan, check, runs=8, fault_rate=0.3)


def test_the_others_go_on_when_a_worker_is_lost():
    plan = aggregated(group(4)) | AsyncGather(1) | Take(7)
    order = ["aggregators[0]", "kill actors[2]", *["aggregators[0]"] * 3]
    assert run_plan(plan, order=order) == [(0, 0), (2, 0), (0, 1), (0, 2), (2, 0), (0, 3), (2, 1)]
    assert (plan.resources["actors"].restarts, plan.resources["aggregators"].restarts) == (1, 0)


class Sees(Operator):
    def process(self, item):
        yield *item, self.context.published("news")


def test_after_a_lost_aggregator_its_workers_go_on_where_they_were_and_get_what_it_took_with_it():
    workers = group(2)
    plan = Numbered(workers) | Sees() | Aggregate(workers, count=1) | AsyncGather(1)
    plan = plan | Tap(lambda item: item[1] or workers.publish("news", "late")) | Take(4)
    seen = run_plan(plan, order=["aggregators[0]", "kill aggregators[0]"])
    assert seen == [(0, 0, None), (1, 0, None), (0, 1, "late"), (1, 1, "late")]
    assert (workers.restarts, plan.resources["aggregators"].restarts) == (0, 1)


def test_a_value_on_its_way_through_an_aggregator_does_not_undo_a_newer_one():
    share = InlineExecutor().share
    host = ActorHost("actors[0]", 0, share(lambda index, restart: index), 0)
    host.invoke("__int__", (), {"news": (2, share("new"))})
    host.invoke("__int__", (), {"news": (1, share("old")), "other": (1, share("kept"))})
    assert host.published == {"news": "new", "other": "kept"}


def test_rows_that_workers_store_earn_credit_through_aggregators():
    workers, replay = FakeWorkers(num_workers=4), ReplayBuffer(1000, num_shards=2)
    collect = ParallelRollouts(workers, fragment_length=4) | StoreToReplay(replay) | Aggregate(workers, count=2)
    train = Replay(replay, batch_size=8) | AsyncGather()
    ratio = ReplayRatio(replay, rows_per_env_step=2)
    plan = Concurrently(collect=collect | AsyncGather(), train=train, schedule=ratio) | Take(40)
    explore(plan, lambda samples: len(samples) == 40, runs=5, fault_rate=0.1)
    run_plan(plan)
    assert 40 * 8 <= 2 * sum(replay.stored_rows) <= 2 * 40 * 8


def test_a_run_resumes_with_aggregators_added(tmp_path):
    plan = training()
    with flowrl.start(plan.remove("Aggregate").remove("ConcatBatches"), run_dir=tmp_path, executor="inline") as run:
        updates = [next(run).updates for _ in range(3)][-1]
        run.save()
    with flowrl.start(plan, run_dir=tmp_path, resume=True) as run:
        result = next(run)
        run.save()
    assert (result.updates, result.batch.weights_version) == (updates + 1, updates)


def test_the_drawing_and_the_profile_show_where_each_stage_runs():
    plan = aggregated(group(6)) | Chunk(3) | AsyncGather(1)
    assert "on aggregators: 2 actors inline\n  Aggregate(actors, count=2)\n  Chunk(3)\non the driver" in repr(plan)
    with flowrl.start(plan) as run:
        for _ in range(4):
            next(run)
        rows = [(s.name, s.runs_on.partition(" ")[0], s.items_in, s.items_out) for s in run.profile().stages]
    assert rows == [
        ("Numbered", "actors", 0, 12),
        ("Aggregate", "aggregators", 12, 12),
        ("Chunk", "aggregators", 12, 4),
        ("AsyncGather", "driver", 4, 4),
    ]


@pytest.mark.parametrize(("stage", "actor"), [("Numbered", r"actors\[1\]"), ("Aggregate", r"aggregators\[1\]")])
def test_an_error_names_its_stage_and_its_actor(stage, actor):
    plan = (aggregated(group(2)) | AsyncGather()).insert_after(stage, Map(lambda item: 1 / (item[0] - 1)))
    with pytest.raises(StageError, match=f"Map on {actor} failed: ZeroDivisionError"):
        list(plan)


def test_it_is_refused_where_it_makes_no_sense():
    workers, replay = group(4), ReplayBuffer(100, num_shards=2)
    step, plain = Aggregate(workers, count=2), Numbered(workers) | AsyncGather()
    forked = plain.insert_after("Numbered", Fork(a=Take(1)))
    for plan, message in [
        (plain.insert_after("AsyncGather", step), "already on the driver; move it before the gather"),
        (aggregated(workers) | SyncGather(), "use AsyncGather"),
        (aggregated(workers) | Aggregate(workers, count=1, name="more") | AsyncGather(), "only one Aggregate"),
        (Numbered(group(4, name="others")) | step | AsyncGather(), "its items come from others"),
        (Replay(replay, batch_size=8) | Aggregate(replay, count=1) | AsyncGather(), "each shard of Replay"),
        (forked.insert_after("Take", step), "move it out of the Fork"),
    ]:
        with pytest.raises(WiringError, match=message):
            plan.check()
    with pytest.raises(ConfigError, match="count=5 is more than the 4 of actors"):
        Aggregate(workers, count=5)
    with pytest.raises(ConfigError, match="takes a group of actors, not int"):
        Aggregate(4, count=2)


@pytest.mark.slow
def test_on_ray_it_goes_on_after_a_hung_worker_and_a_dead_aggregator_and_carries_large_values(ray, caplog):
    class Worker:
        def __init__(self, index):
            self.total = 0

        def receive(self, key, value):
            self.total = int(value.sum())

        def work(self):
            return os.getpid(), np.full(50_000, self.total)

    workers = Actors(Worker, count=1, timeout_s=60)
    plan = ParallelCalls(workers, "work") | Aggregate(workers, count=1) | AsyncGather()

    def until(condition):
        return next(pid for pid, values in run if condition(pid, values[-1]))

    with flowrl.start(plan) as run:
        workers.publish("large", np.ones(50_000))
        first = until(lambda pid, total: total == 50_000)
        members(plan, "aggregators")[0].ref.handle.__ray_call__.remote(lambda _: os._exit(1))
        until(lambda pid, total: plan.resources["aggregators"].restarts)
        workers.publish("large", np.ones(60_000))
        assert until(lambda pid, total: total == 60_000) == first
        workers.timeout_s, workers.on_replaced = 2, lambda index: setattr(workers, "timeout_s", 60)
        for _ in range(3):  # Until every open request has the short timeout.
            next(run)
        workers.members[0].ref.handle.__ray_call__.remote(lambda _: time.sleep(10**6))
        until(lambda pid, total: pid != first and total == 60_000)
        assert (workers.restarts, plan.resources["aggregators"].restarts) == (1, 1)
    assert "actors[0] sent no reply for 2 s" in caplog.text


@pytest.mark.parametrize(
    ("count", "advice"), [(4, "raise max_in_flight."), (64, "put Aggregate before it.")], ids=["few", "many"]
)
def test_the_profile_suggests_it_when_calls_to_many_workers_take_the_time(count, advice):
    sites = locate((Numbered(group(count)) | AsyncGather()).stages)
    stages = [Measured(site=site, stats=StageStats(500, 500, 1.0), thread="driver", replies=500) for site in sites]
    stages[1].waiting_s = 1.0
    assert judge(stages, steady_s=10.0)[1].endswith(advice)
