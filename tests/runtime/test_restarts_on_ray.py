"""Real processes end and hang under a running plan."""

import functools
import gc
import itertools
import os
import threading
import time
import weakref

import gymnasium as gym
import numpy as np
import psutil
import pytest

from flowrl import (
    Actors,
    AsyncGather,
    Concurrently,
    ParallelCalls,
    Replay,
    ReplayBuffer,
    ReplayRatio,
    StoreToReplay,
    SyncGather,
    Take,
    Tap,
)
from flowrl.runs.handle import start
from flowrl_plans import PPOConfig, ppo
from tests.runtime.toys import Closing, Rows, survivors

pytestmark = pytest.mark.timeout(600)


def brittle_env(folder):
    class Brittle(gym.Env):
        """Shows a random episode id and the step in it. Once it ends its process, and once it sleeps for ever."""

        observation_space = gym.spaces.Box(0, 2**20, (2,), np.float32)
        action_space = gym.spaces.Discrete(2)
        steps = 0

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.state = np.array([self.np_random.integers(2**20), 0], np.float32)
            return self.state, {}

        def step(self, action):
            self.steps += 1
            if self.steps == 18:
                if not (folder / "exit").exists():
                    (folder / "exit").touch()
                    os._exit(1)
                if not (folder / "hang").exists():
                    (folder / "hang").write_text(str(os.getpid()))
                    time.sleep(10**6)
            self.state = self.state + np.array([0, 1], np.float32)
            return self.state, 1.0, bool(self.state[1] == 5), False, {}

        def close(self):
            with open(folder / "closed", "a") as file:
                print(os.getpid(), file=file)

    return Brittle


@pytest.mark.slow
def test_a_worker_whose_env_exits_or_hangs_is_replaced(ray, tmp_path, caplog, monkeypatch):
    sizes = {"num_workers": 1, "envs_per_worker": 1, "fragment_length": 8, "hidden_sizes": (4,)}
    plan = ppo(PPOConfig(env=brittle_env(tmp_path), **sizes, timeout_s=300.0))
    seen, learner, workers = [], plan.resources["learner"], plan.resources["workers"]
    assert workers.timeout_s == 300

    def note(batch):
        seen.append((batch, learner.weights().version))
        if len(seen) == 4:  # The next request hangs. Only that one gets a short timeout, since first requests compile.
            workers.timeout_s = 2

    monkeypatch.setattr(workers, "on_replaced", lambda index: setattr(workers, "timeout_s", 300))
    with start(plan.insert_after("SyncGather", Tap(note))) as run:
        for _ in range(8):
            next(run)
        report = run.report()
    assert report["restarts"] == 2
    assert "workers[0] was lost (its process ended" in caplog.text
    assert "workers[0] sent no reply for 2 s" in caplog.text
    origins = [batch.origins[0] for batch, _ in seen]
    assert [(o.worker, o.restart) for o in origins] == [(0, 0)] * 2 + [(0, 1)] * 2 + [(0, 2)] * 4
    assert [origin.weights_version for origin in origins] == [version for _, version in seen]
    firsts = [batch for batch, _ in seen if batch.origins[0].first_row == 0]
    assert all(batch.is_first[0].all() for batch in firsts)
    assert len({batch.obs[0, 0, 0] for batch in firsts}) == 3, "each life has a seed of its own"
    for batch, _ in seen:
        assert (np.diff(batch.obs, axis=0)[batch.valid] == [0, 1]).all(), "no episode is spliced"
    assert report["episode_return_min"] == report["episode_return_max"] == 5
    assert len([pid for pid in (tmp_path / "closed").read_text().split() if int(pid) != os.getpid()]) == 1
    hung = int((tmp_path / "hang").read_text())
    assert survivors([p for p in psutil.Process().children(recursive=True) if p.pid == hung]) == []


@pytest.mark.slow
def test_shards_that_hang_or_die_while_cold_are_replaced_and_no_worker_is_blamed(ray, caplog):
    sources = Actors(Rows, count=1, timeout_s=8)
    replay = ReplayBuffer(10_000, warmup_rows=400, num_shards=2, timeout_s=8)
    collect = ParallelCalls(sources, "batch") | StoreToReplay(replay) | AsyncGather()
    train = Replay(replay, batch_size=8) | AsyncGather()
    plan = Concurrently(collect=collect, train=train, schedule=ReplayRatio(replay, rows_per_env_step=1))
    with start(plan) as run:
        replay.members[0].ref.handle.__ray_call__.remote(lambda _: time.sleep(10**6))
        replay.members[1].ref.handle.__ray_call__.remote(lambda _: os._exit(1))
        while not (replay.restarts == 2 and replay.is_warm(0) and replay.is_warm(1)):
            assert next(run).rows == 8
        assert sources.restarts == 0
        assert run.report()["replay_rows_lost"] >= 2 * Rows.ROWS
    assert "replay[0] did not take a batch within 4 s" in caplog.text
    assert "replay[1] was lost" in caplog.text


def test_an_actor_that_is_lost_during_start_up_is_replaced(ray, tmp_path):
    def make(index):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return Rows(index)

    with Actors(make, count=1) as actors:
        assert actors.restarts == 1
        assert actors.call(0, "batch").result().rows == Rows.ROWS


@pytest.mark.slow
def test_five_runs_close_each_actor_once_and_leave_no_process_thread_or_reservation(ray, tmp_path):
    from ray.util import placement_group_table

    actors = Actors(functools.partial(Closing, path=tmp_path / "closed"), count=1)
    threads = set(threading.enumerate())
    runs = [ParallelCalls(actors, "pid") | SyncGather() | Take(1) for _ in range(5)]
    pids = list(itertools.chain(*runs))
    assert list(map(int, (tmp_path / "closed").read_text().split())) == pids
    assert survivors([p for p in psutil.Process().children(recursive=True) if p.pid in pids]) == []
    assert {
        thread.name for thread in set(threading.enumerate()) - threads if not thread.name.startswith("Dummy")
    } == set()
    assert {row["state"] for row in placement_group_table().values()} == {"REMOVED"}


def test_calls_that_queue_behind_one_another_each_get_the_whole_timeout(ray):
    with Actors(Rows, count=1, timeout_s=1) as actors:
        calls = [actors.call(0, "run", functools.partial(time.sleep, 0.1)) for _ in range(15)]
        assert calls[-1].result() is None
        assert actors.restarts == 0


def test_a_reply_is_freed_without_waiting_for_the_garbage_collector(ray):
    with Actors(Rows, count=1) as actors:
        gc.disable()
        try:
            reply = weakref.ref(actors.call(0, "run", lambda: np.zeros(100_000)).result())
            actors.call_all("pid")  # By its end, Ray's thread has let go of the call before.
            assert reply() is None
        finally:
            gc.enable()
