"""Members that die, hang or fall silent in the middle of an update."""

import functools
import os
import signal
import threading
import time

import numpy as np
import optax
import pytest

import flowrl
from flowrl import ActorLostError, LearnerGroup, StageError, TrainOneStep
from tests.learning.group.toys import (
    assert_close,
    assert_members_identical,
    before_next_update,
    make_batch,
    make_learner,
    on_actor,
)
from tests.runtime.toys import warnings_logged

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray"), pytest.mark.timeout(900)]

with_adam = functools.partial(make_learner, optax.adam(0.1))
FAULTS = {
    "coordinator killed": (0, lambda: os.kill(os.getpid(), signal.SIGKILL), None),
    "other killed": (1, lambda: os.kill(os.getpid(), signal.SIGKILL), None),
    "raising alone": (1, lambda: 1 / 0, None),
    "hung": (1, lambda: threading.Event().wait(), 5.0),
    "silent": (1, lambda: os.kill(os.getpid(), signal.SIGSTOP), None),  # To its peers, this is a cut link.
}


def trained_alone(seeds):
    with with_adam() as alone:
        for seed in seeds:
            alone.train(make_batch(seed))
        return alone.get_state()


@pytest.mark.parametrize(("index", "fault", "timeout_s"), FAULTS.values(), ids=list(FAULTS))
def test_the_group_is_replaced_with_its_optimizer_and_counts_the_lost_updates(index, fault, timeout_s):
    group = LearnerGroup(with_adam(), num_learners=2, save_every_updates=2)
    plan = flowrl.Stream([make_batch(seed) for seed in range(5)]) | TrainOneStep(group)
    with warnings_logged() as warnings, flowrl.start(plan) as run:
        versions = [next(run).updates for _ in range(3)]
        group.members.timeout_s = timeout_s
        before_next_update(group, index, fault)
        replace, noticed_at = group.members.replace, []

        def replacing(*arguments):
            noticed_at.append(time.monotonic())
            group.members.timeout_s = None  # The new members compile.
            replace(*arguments)

        group.members.replace, began = replacing, time.monotonic()
        versions += [next(run).updates, next(run).updates]
        report, state = run.report(), assert_members_identical(group)
    assert noticed_at[0] - began < 60
    assert (versions, group.weights().version) == ([1, 2, 3, 4, 5], 5)
    assert (report["updates"], report["lost_updates"], report["restarts"]) == (5, 1, 1)
    assert any("replacing all 2 learners (restart 1 of 100)" in warning for warning in warnings)
    expected = trained_alone([0, 1, 3, 4])  # The third batch's update was in no state that the driver had.
    assert_close((state["params"], state["optimizers"]), (expected["params"], expected["optimizers"]))


def test_past_max_restarts_the_run_saves_the_newest_state_that_the_driver_has_and_fails(tmp_path):
    group = LearnerGroup(with_adam(), num_learners=2, save_every_updates=2, max_restarts=0)
    plan = flowrl.Stream([make_batch(seed) for seed in range(4)]) | TrainOneStep(group)
    with flowrl.start(plan, run_dir=tmp_path) as run:
        next(run), next(run), next(run)
        before_next_update(group, 1, lambda: os._exit(1))
        with pytest.raises(StageError, match="learners has used up its 0 restarts") as raised:
            next(run)
    assert isinstance(raised.value.error, ActorLostError)
    alone = with_adam()
    with flowrl.start(flowrl.Stream([]) | TrainOneStep(alone), run_dir=tmp_path, resume=True):
        assert alone.updates == 3
        assert_close(alone.get_state()["optimizers"], trained_alone([0, 1])["optimizers"])


def test_an_error_in_the_loss_ends_the_run_with_no_restart_and_shows_the_users_line():
    def faulty(model, batch, context):
        return batch.reward * (1 / 0), {}, {}

    group = LearnerGroup(flowrl.Learner(make_learner().policy, faulty, optax.sgd(1.0)), num_learners=2)
    with pytest.raises(StageError, match=r"(?s)on learners\[0\] failed: ZeroDivisionError.*\(1 / 0\)"):
        list(flowrl.Stream([make_batch()]) | TrainOneStep(group))
    assert group.members.restarts == 0


def test_if_only_one_member_cannot_fetch_a_batch_all_drop_it(monkeypatch):
    from flowrl.learning.group import rows

    def fail_once(member):
        from flowrl.learning.group import rows

        fetch = rows.fetch

        def failing(*arguments):
            rows.fetch = fetch
            raise ActorLostError("its node is gone")

        rows.fetch = failing

    monkeypatch.setattr(rows, "MIN_PIECE_BYTES", 1)
    with LearnerGroup(with_adam(), num_learners=2) as group:
        on_actor(group.members, 1, fail_once)
        report = flowrl.train(flowrl.Stream(map(make_batch, range(2))) | TrainOneStep(group), progress=False).report
        assert (report["rows_dropped"], report["updates"], report["restarts"]) == (64, 1, 0)
        assert_close(assert_members_identical(group)["params"], trained_alone([1])["params"])
        assert np.abs(group.weights().params["actor"]).max() > 0
