"""One group of two members, beside a learner alone. The tests share the group, since it takes seconds to start."""

import ipaddress
import time

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import flowrl
from flowrl import LearnerGroup, NonFiniteError, ParallelCalls, SyncGather, Take, TrainOneStep
from flowrl.dataflow.failure import RowsLostError
from flowrl.learning.group import learner_group, rows
from tests.learning.group.toys import (
    MAX_NORM,
    assert_close,
    assert_members_identical,
    before_next_update,
    make_batch,
    make_learner,
    process_of,
)
from tests.runtime.toys import Fragments, warnings_logged


@pytest.fixture(scope="module")
def started(ray):
    with LearnerGroup(make_learner(), num_learners=2) as group, make_learner() as alone:
        yield group, alone, alone.get_state()


@pytest.fixture
def pair(started):
    *learners, first_state = started
    for learner in learners:
        learner.set_state(first_state)
    return learners


def halves(batch):
    parts = [{name: leaf[:, half] for name, leaf in batch.fields.items()} for half in (slice(4), slice(4, None))]
    return [flowrl.Batch(**fields) for fields in parts]


@pytest.mark.parametrize("first_rows", [3, 0])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_two_members_with_uneven_shares_make_the_updates_of_one_learner(pair, monkeypatch, first_rows, in_pieces):
    group, alone = pair
    if in_pieces:
        monkeypatch.setattr(rows, "MIN_PIECE_BYTES", 1)
    for seed in range(3):
        batch = make_batch(seed, first_rows=first_rows)
        (metrics, outputs), expected = group.train(batch), alone.train(batch)
        assert_close((metrics, outputs), expected)
        assert metrics["gradient_norm"] > 2 * MAX_NORM  # So clipping has a part in it.
        assert_array_equal(outputs["reward"], np.nan_to_num(batch.reward))
        assert_close(vars(group.weights()), vars(alone.weights()))
    assert group.updates == 3
    assert_close(group.get_state(), alone.get_state())
    assert_close(assert_members_identical(group)["params"], alone.weights().params)


def test_a_batch_of_filler_makes_no_update(pair):
    group, _ = pair
    batch = make_batch()
    assert group.train(batch.replace(valid=np.zeros_like(batch.valid)))[0] == {}
    assert group.updates == assert_members_identical(group)["updates"] == 0


def test_a_late_member_is_waited_for(pair):
    group, alone = pair
    before_next_update(group, 1, lambda: time.sleep(1.5))
    assert_close(group.train(make_batch()), alone.train(make_batch()))
    assert group.members.restarts == 0


def test_after_a_nan_in_one_members_share_no_member_has_applied_the_update(pair):
    group, alone = pair
    group.train(make_batch()), alone.train(make_batch())
    reward = make_batch().reward.copy()
    reward[0, 7] = np.nan
    with pytest.raises(NonFiniteError, match="training after update 1 gave"):
        group.train(make_batch().replace(reward=reward))
    assert_close(assert_members_identical(group)["params"], alone.weights().params)
    assert_close(group.train(make_batch(1)), alone.train(make_batch(1)))
    assert (group.updates, group.members.restarts) == (2, 0)


def test_members_listen_on_loopback_only(pair):
    group, _ = pair
    group.train(make_batch())
    listening = [
        [one.laddr.ip for one in process_of(group.members, index).net_connections() if one.status == psutil.CONN_LISTEN]
        for index in range(2)
    ]
    assert [len(addresses) for addresses in listening] == [3, 2]  # Ray's, the collectives', and one coordinator.
    for address in map(ipaddress.ip_address, listening[0] + listening[1]):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback


def wait_until_lost(sent):
    """Ray frees a dead actor's values up to a second late, and until then a batch of them can still be trained on."""
    deadline = time.monotonic() + 60
    with pytest.raises(RowsLostError):  # noqa: PT012
        while time.monotonic() < deadline:
            sent.fetch()
            time.sleep(0.05)


def test_rows_go_from_actors_to_members_by_reference_and_a_batch_whose_actor_died_is_dropped(pair, monkeypatch):
    group, alone = pair
    fetches, fetch = [], rows.fetch
    monkeypatch.setattr(rows, "fetch", lambda *arguments: fetches.append(1) or fetch(*arguments))
    parts = [half for seed in range(4) for half in halves(make_batch(seed))]
    with flowrl.Actors(lambda index: Fragments(parts, stop_before=3), count=1) as source:
        plan = ParallelCalls(source, "next") | SyncGather() | flowrl.ConcatBatches(rows=128) | TrainOneStep(group)
        with warnings_logged() as warnings, flowrl.start(plan | Take(2)) as run:
            first = next(run)
            assert_close(first.metrics, alone.train(make_batch(0))[0])
            assert (first.batch.valid_rows, "log_prob" in first.batch, fetches) == (64, True, [])
            assert_array_equal(first.batch.obs, make_batch(0).obs)
            assert fetches == [1]

            def send_once_lost(batch, members):
                monkeypatch.undo()
                wait_until_lost(sent := rows.for_members(batch, members))
                return sent

            # The actor dies after the first half of the second batch, and its replacement begins again.
            monkeypatch.setattr(learner_group, "for_members", send_once_lost)
            assert next(run).updates == 2
            assert run.report()["rows_dropped"] == 6
    assert any("rows cannot be fetched" in warning for warning in warnings)
    assert group.members.restarts == 0


def test_a_checkpoint_of_a_group_resumes_on_one_learner_and_the_other_way_round(pair, tmp_path):
    group, alone = pair
    batches = [make_batch(seed) for seed in range(3)]
    for batch in batches:
        alone.train(batch)
    single = make_learner()
    for learner, batch in zip((group, single, group), batches, strict=True):
        plan = flowrl.Stream([batch]) | TrainOneStep(learner)
        with warnings_logged() as warnings:
            flowrl.train(plan, run_dir=tmp_path, resume=True, progress=False)
        assert not warnings
    assert_close(group.get_state(), alone.get_state())
