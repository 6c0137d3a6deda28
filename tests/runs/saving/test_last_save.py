"""The save of a run that was stopped or has failed, whatever state its parts are in."""

import contextlib
import shutil
import sqlite3
import threading

import numpy as np
import pytest

import flowrl
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.replay.by_policy import PolicyShards
from flowrl.runs import saver as saving
from flowrl.runs.config.options import RunOptions
from flowrl.runs.recorded import RecordedRun
from flowrl.runs.saving.checkpoints import find_checkpoint
from tests.runs.counting import Total, plan
from tests.runs.test_formats import V1, stored_plan


def opened(made, run_dir, **options):
    options = RunOptions(run_dir=run_dir, resume=True, keep_checkpoints=1, **options)
    return contextlib.closing(RecordedRun(made, options).open())


def advance(recorded, updates):
    while recorded.monitor.count("updates") < updates:
        recorded.run.advance()


def names(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


@pytest.fixture
def hang(monkeypatch):
    """A function that returns only when the test is over."""
    over = threading.Event()
    monkeypatch.setattr(saving, "USERS_TIMEOUT_S", 0.5)
    yield lambda *arguments: over.wait()
    over.set()


def broken(*arguments):
    raise KeyError("gone")


@pytest.mark.parametrize("fault", ["raises", "hangs", "unstorable"])
def test_a_state_that_cannot_be_had_is_left_out_and_taken_from_the_checkpoint_before(
    tmp_path, monkeypatch, caplog, hang, fault
):
    with opened(plan(), tmp_path) as recorded, monkeypatch.context() as patch:
        advance(recorded, 2)
        recorded.save()
        advance(recorded, 5)
        patch.setattr(Total, "get_state", {"raises": broken, "hangs": hang, "unstorable": lambda self: {1}}[fault])
        recorded.save_last()
    (notice,) = caplog.messages
    assert notice.startswith("could not save total: ")
    assert {"raises": f"{__file__}, line", "hangs": "no answer within", "unstorable": "is a set"}[fault] in notice
    assert names(tmp_path) == ["000001", "000002"]
    caplog.clear()
    with opened(plan(), tmp_path) as recorded:
        assert (recorded.monitor.count("updates"), recorded.run.resources["total"].value[0]) == (5, 2)
        recorded.save()
    assert caplog.messages == [
        "the checkpoint 000002 was saved without total, so that is taken from the earlier checkpoint 000001"
    ]
    assert names(tmp_path) == ["000003"]


def test_a_resume_says_what_no_checkpoint_has(tmp_path, monkeypatch, caplog):
    with opened(plan(), tmp_path) as recorded, monkeypatch.context() as patch:
        advance(recorded, 2)
        patch.setattr(Total, "get_state", broken)
        recorded.save_last()
    caplog.clear()
    with opened(plan(), tmp_path) as recorded:
        assert recorded.monitor.count("updates") == 2
    assert caplog.messages == [
        "the checkpoint 000001 was saved without total, and no earlier one has that, so it starts fresh"
    ]


def test_a_checkpoint_without_its_weights_is_passed_over_and_is_never_the_best(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Total, "holds_weights", True)
    with opened(plan(returns=range(9)), tmp_path) as recorded, monkeypatch.context() as patch:
        advance(recorded, 2)
        recorded.save()
        advance(recorded, 5)
        patch.setattr(Total, "get_state", broken)
        recorded.save_last()
    assert find_checkpoint(tmp_path, best=True).path.name == "000001"
    with opened(plan(), tmp_path) as recorded:
        assert recorded.monitor.count("updates") == 2
    assert "000002 was saved without total; falling back to 000001" in caplog.text


def test_a_thread_local_state_is_saved_as_the_run_has_it(tmp_path, monkeypatch):
    local = threading.local()
    local.count = 7
    monkeypatch.setattr(Total, "get_state", lambda self: getattr(local, "count", 0))
    with opened(plan(), tmp_path) as recorded:
        recorded.save_last()
    assert find_checkpoint(tmp_path).load()["resources"]["total"]["state"] == 7


def test_a_state_that_only_its_own_thread_can_read_is_saved(tmp_path, monkeypatch):
    database = sqlite3.connect(":memory:")
    monkeypatch.setattr(Total, "get_state", lambda self: database.execute("select 7").fetchone())
    with opened(plan(), tmp_path) as recorded:
        recorded.save_last()
    database.close()
    assert find_checkpoint(tmp_path).load()["resources"]["total"]["state"] == (7,)


def test_another_thread_saves_while_a_stage_hangs(tmp_path):
    def save_elsewhere(item):
        thread = threading.Thread(target=lambda: recorded.save_last(finish_item=False))
        thread.start()
        thread.join()

    with opened(plan() | flowrl.Tap(save_elsewhere), tmp_path) as recorded:
        advance(recorded, 1)
        assert recorded.saving.idle_s is None
    assert find_checkpoint(tmp_path).summary["updates"] == 1


def with_replay(executor="inline"):
    """Stores 100 rows for each update, in arrays that are large enough to be streamed."""
    replay = flowrl.ReplayBuffer(4000, num_shards=2, executor=executor)
    batch = flowrl.Batch(obs=np.ones((101, 1, 200), np.float32), reward=np.ones((100, 1)))
    return plan() | flowrl.Map(lambda item: batch) | flowrl.StoreToReplay(replay), replay


def resumed_rows(run_dir):
    made, replay = with_replay()
    with opened(made, run_dir, checkpoint_replay=True):
        return sum(replay.stored_rows)


@pytest.mark.parametrize("when", ["before", "half-way"])
@pytest.mark.parametrize("last", [True, False])
def test_a_lost_shard_costs_only_its_own_rows(tmp_path, monkeypatch, caplog, when, last):
    made, replay = with_replay()
    with opened(made, tmp_path, checkpoint_replay=True) as recorded:
        advance(recorded, 4)
        recorded.save()
        kill, read_part = replay.members[1].ref.kill, PolicyShards.read_part
        if when == "before":
            kill()
        else:
            monkeypatch.setattr(PolicyShards, "read_part", lambda *arguments: (kill(), read_part(*arguments))[1])
        recorded.save_last() if last else recorded.save()
        assert replay.restarts == (0 if last else 1)
    assert ("could not save what only replay[1] held: replay[1] was killed" in caplog.text) == last
    assert resumed_rows(tmp_path) == 200
    assert ("000002 was saved without what only replay[1] held" in caplog.text) == last


@pytest.mark.parametrize("fault", ["all lost", "hangs half-way"])
def test_replay_that_cannot_be_read_comes_from_the_checkpoint_before(tmp_path, monkeypatch, caplog, hang, fault):
    made, replay = with_replay()
    with opened(made, tmp_path, checkpoint_replay=True) as recorded, monkeypatch.context() as patch:
        advance(recorded, 4)
        recorded.save()
        advance(recorded, 6)
        if fault == "all lost":
            for member in replay.members:
                member.ref.kill()
        else:
            patch.setattr(saving, "OWN_TIMEOUT_S", 0.5)
            call = ActorGroup.call
            patch.setattr(ActorGroup, "call", lambda *given: hang() if "read_part" in given else call(*given))
        recorded.save_last()
    assert find_checkpoint(tmp_path).summary["updates"] == 6
    assert resumed_rows(tmp_path) == 400
    assert "saved without replay, so that is taken from the earlier checkpoint 000001" in caplog.text


@pytest.mark.slow
def test_a_stopped_and_a_dead_process_are_given_up_and_not_replaced(tmp_path, caplog):
    import psutil

    made, replay = with_replay("ray")
    with opened(made, tmp_path, checkpoint_replay=True) as recorded:
        advance(recorded, 4)
        recorded.save()
        shards = [child for child in psutil.Process().children(recursive=True) if "ray::RayHost" in child.name()]
        assert len(shards) == 2
        shards[0].kill()
        shards[1].suspend()
        try:
            recorded.save_last(finish_item=False)
        finally:
            shards[1].resume()
        assert replay.restarts == 0
    assert "did not answer" in caplog.text
    assert resumed_rows(tmp_path) == 400


@pytest.mark.slow
def test_a_league_is_saved_without_a_learner_actor_that_is_lost(tmp_path, caplog):
    run_dir = shutil.copytree(V1 / "league", tmp_path / "league")
    with opened(stored_plan(V1 / "league"), run_dir, checkpoint_replay=True) as recorded:
        learners = recorded.run.resources["learners"]
        rows = learners.stored_rows
        learners.members[1].ref.kill()
        recorded.save_last(finish_item=False)
        assert learners.restarts == 0
    assert caplog.messages == ["could not save what only learners[1] held: learners[1] was killed"]
    with opened(stored_plan(V1 / "league"), run_dir) as recorded:
        assert recorded.resumed_from.path.name == "000002"
        assert recorded.run.resources["learners"].stored_rows == [rows[0], 0]
        assert recorded.run.resources["policies"].updates_of("main_exploiter") == 4
        advance(recorded, 22)
