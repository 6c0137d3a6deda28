import os
import threading
import time

import pytest

from flowrl import ActorLostError, AsyncGather, Chunk, Filter, Map, Operator, StageError, SyncGather, Take, Tap
from flowrl.dataflow.runner import loop
from flowrl.dataflow.runner.run import Run
from flowrl.testing import explore, run_plan
from tests.dataflow.parts import Numbered, group


class WithPublished(Operator):
    def process(self, item):
        yield item[0], self.context.published("passed", 0)


def publishing(actors):
    """Publishes how many items have passed."""
    passed = []
    return Tap(lambda item: (passed.append(item), actors.publish("passed", len(passed))))


def test_sync_gather_yields_in_shard_order_whoever_replies_first():
    plan = Numbered(group(3), [2, 1, 3]) | SyncGather()
    assert run_plan(plan, order=[2, 1, 0, 2, 0]) == [(0, 0), (1, 0), (2, 0), (0, 1), (2, 1), (2, 2)]


def test_a_round_carries_what_the_whole_round_before_published():
    actors = group(2)
    plan = Numbered(actors) | WithPublished() | SyncGather() | publishing(actors) | Take(6)
    assert [passed for _, passed in plan] == [0, 0, 2, 2, 4, 4]


def test_rounds_stay_whole_when_actors_are_lost():
    plan = Numbered(group(3)) | SyncGather() | Map(lambda item: item[0]) | Take(30)
    explore(plan, lambda shards: shards == [0, 1, 2] * 10, runs=20, fault_rate=0.3)


@pytest.mark.parametrize(("max_in_flight", "expected"), [(1, [0, 1, 2, 3, 4]), (3, [0, 0, 0, 1, 2])])
def test_an_actors_news_is_max_in_flight_of_its_own_requests_old(max_in_flight, expected):
    actors = group(1)
    plan = Numbered(actors) | WithPublished() | AsyncGather(max_in_flight) | publishing(actors) | Take(5)
    assert [passed for _, passed in plan] == expected


@pytest.mark.parametrize("gather", [SyncGather(), AsyncGather(3)], ids=repr)
def test_stages_on_actors_have_their_own_state_and_are_flushed(gather):
    chunks = Numbered(group(2), [3, 1]) | Chunk(2) | gather
    assert sorted(chunks) == [[(0, 0), (0, 1)], [(0, 2)], [(1, 0)]]
    assert sorted(Numbered(group(2)) | Take(3) | Chunk(2) | gather | Map(len)) == [1, 1, 2, 2]
    assert list(Numbered(group(2)) | Take(0) | gather) == []


def test_facts_arrive_even_when_no_item_does():
    class Counts(Operator):
        def process(self, item):
            self.context.count("seen")
            yield item

    run = Run((Numbered(group(2), [3, 4]) | Counts() | Filter(lambda _: False) | AsyncGather()).stages)
    assert list(run.results()) == []
    assert run.telemetry.counters == {"seen": 7}


def test_every_shard_and_every_life_has_a_seed_of_its_own():
    class Seed(Operator):
        def process(self, item):
            yield self.context.seed

    seeds = run_plan(Numbered(group(2)) | Seed() | AsyncGather(1) | Take(4), order=[0, 1, 1, "kill actors[1]", 1])
    assert seeds[1] == seeds[2]
    assert len(set(seeds)) == 3


def test_losses_beyond_max_restarts_fail_the_run():
    plan = Numbered(group(1, max_restarts=1)) | AsyncGather() | Take(9)
    with pytest.raises(ActorLostError, match=r"actors\[0\].*max_restarts"):
        run_plan(plan, order=[0, "kill actors[0]", 0, "kill actors[0]"])


def test_a_slow_driver_does_not_make_inline_actors_time_out(monkeypatch):
    monkeypatch.setattr(loop, "TIMEOUT_CHECK_S", 0.0)
    actors = group(2)
    assert len(list(Numbered(actors, [5, 5]) | AsyncGather(timeout_s=1e-9))) == 10
    assert actors.restarts == 0


@pytest.mark.parametrize("gather", [pytest.param(SyncGather, marks=pytest.mark.slow), AsyncGather])
def test_a_hung_actor_is_replaced_after_the_timeout(ray, tmp_path, gather):
    def hang_once(item):
        if item == (0, 1) and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            threading.Event().wait()

    actors = group(1, ray)
    assert list(Numbered(actors, [2]) | Tap(hang_once) | gather(timeout_s=2)) == [(0, 0), (0, 0), (0, 1)]
    assert actors.restarts == 1


def test_on_ray_nothing_is_lost_and_neither_a_slow_actor_nor_a_slow_driver_does_harm(ray):
    with group(2, ray) as actors:
        expected = [(shard, n) for shard in (0, 1) for n in range(20)]
        assert sorted(Numbered(actors, [20, 20]) | AsyncGather(3)) == expected
        pids = list(Numbered(actors) | Map(lambda _: os.getpid()) | SyncGather() | Take(2))
        assert len({os.getpid(), *pids}) == 3

        results = iter(Numbered(actors) | Tap(lambda _: time.sleep(0.25)) | AsyncGather() | Take(14))
        next(results)
        cpu_s, wall_s = time.process_time(), time.monotonic()
        assert len(list(results)) == 13
        assert time.process_time() - cpu_s < 0.1 * (time.monotonic() - wall_s)

        with Run((Numbered(actors) | AsyncGather(2) | Tap(lambda _: time.sleep(0.02))).stages) as run:
            (running,) = run.assembly.sources
            while running.delivered < 20:
                run.advance()
                assert running.arrived - running.delivered <= running.in_flight <= 4


def test_a_shard_that_is_finished_from_the_start_produces_nothing():
    class OnlyTheFirst(Numbered):
        def setup(self, context):
            self.finished = context.shard > 0

    assert list(OnlyTheFirst(group(2), [1, 1]) | SyncGather()) == [(0, 0)]


def test_a_source_that_returns_its_item_is_not_taken_apart():
    class Returns(Numbered):
        def produce(self, actor):
            return {"a": 1}

    with pytest.raises(StageError, match=r"produce\(\) must yield its items, but it returned dict"):
        list(Returns(group()) | SyncGather() | Take(1))
