import threading

import pytest

from flowrl import (
    AsyncGather,
    Chunk,
    Concurrently,
    Map,
    ParallelRollouts,
    Prefetch,
    Replay,
    ReplayBuffer,
    ReplayRatio,
    RoundRobin,
    Shuffle,
    StallError,
    StoreToReplay,
    Stream,
    SyncGather,
    Take,
    Tap,
)
from flowrl.dataflow.runner import run as run_module
from flowrl.dataflow.runner.run import Run
from flowrl.testing import FakeWorkers, fake_batches
from tests.dataflow.parts import Endless, Gated, Numbered, group


def test_a_source_that_is_always_ready_starves_nobody():
    actors = Numbered(group(2)) | AsyncGather() | Map(lambda item: f"actor {item[0]}")
    results = list(Concurrently(numbers=Endless() | Map(lambda _: "number"), actors=actors) | Take(200))
    assert min(results.count(kind) for kind in ("number", "actor 0", "actor 1")) > 20


def test_each_branch_is_flushed_when_it_ends_and_the_merge_when_all_have():
    plan = Concurrently(a="a" | Chunk(5), b=Endless() | Take(4), schedule=RoundRobin()) | Chunk(9)
    ((*early, last),) = plan
    assert (early.count(["a"]), last, len(early)) == (1, 3, 4)


def test_round_robin_keeps_its_weights_over_gathers():
    a = Numbered(group(3, name="a")) | AsyncGather() | Map(lambda _: "a")
    b = Numbered(group(2, name="b")) | SyncGather() | Chunk(2) | Map(lambda _: "b")
    results = list(Concurrently(a=a, b=b, schedule=RoundRobin(a=3)) | Take(400))
    assert results.count("b") == pytest.approx(100, abs=2)


def test_round_robin_skips_a_branch_that_cannot_produce_yet():
    seen = []
    late = Gated(group(1), lambda: len(seen) >= 3, [2]) | AsyncGather(1)
    results = list(Concurrently(late=late, early="abcdefgh" | Tap(seen.append), schedule=RoundRobin()))
    assert results[:3] == list("abc")
    assert results.index((0, 1)) < results.index("h")


def test_nested_schedules_both_hold():
    inner = Concurrently(a="a" * 99, b="b" * 99, schedule=RoundRobin(b=2))
    plan = Concurrently(inner=inner, c="c" * 99, schedule=RoundRobin(inner=3)) | Take(40)
    assert "".join(sorted(plan)) == "a" * 10 + "b" * 20 + "c" * 10
    assert plan.stage_names == [
        "Concurrently",
        "inner/Concurrently",
        "inner/a/Source",
        "inner/b/Source",
        "c/Source",
        "Take",
    ]


def test_a_plan_that_can_never_go_on_says_what_each_source_waits_for():
    replay = ReplayBuffer(100, warmup_rows=10)
    plan = Concurrently(
        train=Replay(replay, batch_size=2) | SyncGather(), other=Gated(group(), lambda: False) | AsyncGather()
    )
    with pytest.raises(StallError) as caught:
        list(plan)
    assert "train/SyncGather waits for replay to warm up (0 of 10 rows stored)" in str(caught.value)
    assert "other/AsyncGather waits for the gate to open" in str(caught.value)
    assert not replay.running


@pytest.mark.parametrize("between", [Map(lambda batch: batch), Prefetch(1)], ids=["plain", "threaded"])
def test_sampling_ends_when_collecting_has_and_its_credit_is_spent(between):
    replay = ReplayBuffer(100, warmup_rows=4)
    collect = Stream(fake_batches(5, episode_length=99)) | between | StoreToReplay(replay)
    train = Replay(replay, batch_size=3) | SyncGather()
    assert (
        len(list(Concurrently(collect=collect, train=train, schedule=ReplayRatio(replay, rows_per_env_step=1)))) == 12
    )


def test_a_branch_that_ends_before_it_was_ever_asked_says_why(caplog):
    replay = ReplayBuffer(100, warmup_rows=50)
    collect = fake_batches(1) | StoreToReplay(replay)
    assert list(Concurrently(collect=collect, train=Replay(replay, batch_size=2) | SyncGather())) == []
    assert caplog.messages == [
        "train/SyncGather ends with nothing, while it waits for replay to warm up (8 of 50 rows stored)"
    ]


def test_a_run_with_no_results_warns_with_what_it_waits_for(monkeypatch, caplog):
    monkeypatch.setattr(run_module, "QUIET_WARNING_S", 1e-4)
    replay = ReplayBuffer(10_000, warmup_rows=2_000)
    collect = ParallelRollouts(FakeWorkers(), fragment_length=4) | AsyncGather() | StoreToReplay(replay)
    list(Concurrently(collect=collect, train=Replay(replay, batch_size=2) | SyncGather()) | Take(1))
    assert "no result for" in caplog.text
    assert "train/SyncGather waits for replay to warm up" in caplog.text
    assert len(caplog.records) < 20


def test_a_run_names_the_actor_that_it_waits_for(ray):
    with Run((Numbered(group(1, ray)) | Tap(lambda _: threading.Event().wait(1)) | AsyncGather(1)).stages) as run:
        run.advance()
        assert "AsyncGather waits for a reply from actors[0]" in run.assembly.dispatcher.waiting()


def test_rows_that_are_flushed_after_a_prefetch_are_still_trained_on():
    never = threading.Event()

    def batches():
        yield from fake_batches(2, episode_length=99)
        never.wait(0.2)  # A slow source: the driver is idle when the thread finds the end.

    replay = ReplayBuffer(100, warmup_rows=4)
    collect = Stream(batches()) | Prefetch() | Shuffle(9) | StoreToReplay(replay)
    train = Replay(replay, batch_size=3) | SyncGather()
    assert len(list(Concurrently(collect=collect, train=train, schedule=ReplayRatio(replay, rows_per_env_step=1)))) == 4
