"""Actors are lost under a running plan. Inline, a test ends one with `kill()`, at a moment of its choice."""

import functools
import gc
import sys
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest

import flowrl
from flowrl import (
    ActorCritic,
    ActorLostError,
    Actors,
    ApexEpsilons,
    AsyncGather,
    Concurrently,
    Map,
    ParallelCalls,
    ParallelRollouts,
    Policy,
    QNetwork,
    Replay,
    ReplayBuffer,
    ReplayRatio,
    RolloutWorkers,
    StoreToReplay,
    SyncGather,
    Take,
    Tap,
    TrainResult,
    UpdatePriorities,
)
from flowrl.dataflow.actors.group import ReplacedError
from flowrl.dataflow.actors.host import ActorHost
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.runs.handle import start
from flowrl_plans import PPOConfig, ppo
from tests.runtime.toys import Probe, Rows

LINEAR_Q = functools.partial(QNetwork, hidden_sizes=(), dueling=False)  # Each worker compiles its own.


def kill(group, index):
    group.members[index].ref.kill()


class Brief(gym.Env):
    """Episodes of one step, each with a name that has not been used before."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)
    made = None

    def __init__(self):
        self.closed, self.episodes, self.obs = 0, 0, np.zeros(1, np.float32)
        if self.made is not None:
            self.made.append(self)

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        self.episodes += 1
        return self.obs, 1.0, True, False, {"agent": f"agent {id(self)} {self.episodes}"}

    def close(self):
        self.closed += 1


def test_every_restart_is_logged_and_counted(caplog):
    actors = Actors(Probe, count=2, executor="inline")
    with start(ParallelCalls(actors, "pid") | AsyncGather(max_in_flight=3)) as run:
        for index in (0, 1, 1):
            kill(actors, index)
            for _ in range(30):
                next(run)
        assert run.report()["restarts"] == 3
    assert [message.split(": ")[1] for message in caplog.messages] == [
        f"actors[{index}] was killed; replacing it (restart {number} of 100)"
        for number, index in enumerate((0, 1, 1), 1)
    ]


def test_a_replacement_serves_a_peer_whose_call_overtakes_the_order_to_build():
    made = []
    host = ActorHost("replay[2]", 2, InlineExecutor().share(lambda *life: made.append(life) or "abc"), restart=1)
    assert host.invoke("upper", (), {}) == "ABC"
    assert host.build() is None
    assert made == [(2, 1)]


def test_endless_failure_stops_at_the_cap():
    actors = Actors(Probe, count=1, executor="inline", max_restarts=4)
    with pytest.raises(ActorLostError, match="used up its 4 restarts"):
        list(ParallelCalls(actors, "pid") | SyncGather() | Tap(lambda _: kill(actors, 0)))


def test_replacements_that_never_answer_stop_the_run_early():
    class Doomed(Actors):
        def on_replaced(self, index):
            kill(self, index)

    actors = Doomed(Probe, count=1, executor="inline")
    with pytest.raises(ActorLostError, match="replacement 3 in a row"):
        list(ParallelCalls(actors, "pid") | SyncGather() | Tap(lambda _: kill(actors, 0)))


def test_a_synchronous_plan_trains_on_full_fresh_batches_and_evaluates_exactly():
    sizes = {"num_workers": 2, "envs_per_worker": 2, "fragment_length": 8, "hidden_sizes": (4,)}
    plan = ppo(PPOConfig(**sizes, executor="inline", eval_every_updates=1, eval_episodes=5, eval_workers=1))
    batches, learner = [], plan.resources["learner"]
    tap = Tap(lambda batch: batches.append((batch, learner.weights().version)))
    with start(plan.insert_before("TrainOneStep", tap)) as run:
        results = [next(run)]
        kill(run.resources["workers"], 1)
        kill(run.resources["eval_workers"], 0)
        results += [next(run) for _ in range(4)]
        assert run.report()["restarts"] == 2
    assert [batch.rows for batch, _ in batches] == [32] * 5
    assert [[o.restart for o in batch.origins] for batch, _ in batches] == [[0, 0]] + [[0, 1]] * 4
    assert all(origin.weights_version == version for batch, version in batches for origin in batch.origins)
    evaluations = [result.evaluation for result in results if result.evaluation]
    assert len(evaluations) >= 2
    assert {len(evaluation.episodes) for evaluation in evaluations} == {5}


def test_each_of_eight_apex_workers_keeps_its_epsilon():
    policy = Policy("CartPole-v1", LINEAR_Q, exploration=ApexEpsilons())
    workers = RolloutWorkers("CartPole-v1", policy, num_workers=8, executor="inline")
    with workers:
        kill(workers, 5)
        with pytest.raises(ReplacedError):
            workers.call_all("exploration_levels")
        assert workers.restarts == 1
        np.testing.assert_allclose(np.ravel(workers.call_all("exploration_levels")), 0.4 ** np.arange(1, 9), rtol=1e-5)


def trained(batch):
    """A result with errors that differ from row to row."""
    errors = 9.0 + np.arange(batch.rows).reshape(batch.valid.shape)
    return TrainResult(batch=batch, outputs={"td_error": errors}, metrics={}, updates=1)


@pytest.mark.parametrize("noticed_by_the_update", [False, True])
def test_priorities_of_rows_lost_with_a_shard_are_counted_and_touch_no_new_row(noticed_by_the_update):
    replay = ReplayBuffer(100, priority_alpha=1.0, priority_beta=1.0, num_shards=1, executor="inline")
    with replay:
        list(StoreToReplay(replay)([Rows(0).batch()]))
        old = replay.call(0, "sample", 6).result()
        kill(replay, 0)
        if not noticed_by_the_update:
            list(StoreToReplay(replay)([Rows(0).batch()] * 2))  # The first is lost, and reveals that.
        with start(flowrl.Stream([trained(old)]) | UpdatePriorities(replay)) as run:
            list(run)
            assert run.report()["stale_priority_updates"] == 6
        list(StoreToReplay(replay)([Rows(0).batch()]))
        assert replay.restarts == 1
        assert (replay.call(0, "sample", 200).result().importance_weight == 1).all()


@pytest.mark.parametrize("gather", [SyncGather, AsyncGather])
@pytest.mark.parametrize("seed", range(4))
def test_the_replay_ratio_holds_and_never_stalls_when_shards_restart(gather, seed):
    sources = Actors(Rows, count=3, executor="inline")
    replay = ReplayBuffer(10_000, warmup_rows=80, num_shards=2, executor="inline")
    collect = ParallelCalls(sources, "batch") | StoreToReplay(replay) | gather()
    train = Replay(replay, batch_size=4) | gather()
    plan = Concurrently(collect=collect, train=train, schedule=ReplayRatio(replay, rows_per_env_step=1))
    with start(plan, seed=seed) as run:
        kill(replay, 0)  # While it is cold, so that only the workers can notice.
        for victims in ([1], [0, 1]):
            for _ in range(50):
                next(run)
            for shard in victims:
                kill(replay, shard)
        samples = [next(run) for _ in range(1200)]
        assert replay.restarts == 4
        assert run.report()["replay_rows_lost"] > 0
        earned = sum(replay.stored_rows) - 80
    assert {batch.rows for batch in samples} == {4}
    # Credit from before the last restarts is gone. What is in flight, at either end, is at most two rounds.
    assert abs(4 * len(samples) - earned) <= 2 * 3 * Rows.ROWS


def test_five_runs_close_each_env_once_and_leave_no_thread(monkeypatch):
    monkeypatch.setattr(Brief, "made", [])
    workers = RolloutWorkers(Brief, Policy(Brief, LINEAR_Q, exploration=ApexEpsilons()), envs_per_worker=2)
    before = set(threading.enumerate())
    plan = ParallelRollouts(workers, fragment_length=2) | SyncGather() | Take(2)
    for _ in range(4):
        list(plan)
    list(plan | Tap(lambda _: workers.restarts or kill(workers, 0)))
    assert len(Brief.made) >= 6 * 2
    assert {env.closed for env in Brief.made} == {1}
    assert set(threading.enumerate()) <= before


@pytest.mark.slow
def test_memory_is_flat_over_100_000_short_episodes():
    workers = RolloutWorkers(Brief, Policy(Brief, ActorCritic), envs_per_worker=100, info_keys=["agent"])
    used = []

    def measure(batch):
        if workers.env_steps in (10_000, 110_000):
            gc.collect()
            used.append((psutil.Process().memory_info().rss, sys.getallocatedblocks()))

    plan = ParallelRollouts(workers, fragment_length=10) | SyncGather() | Map(measure)
    assert flowrl.train(plan, stop_env_steps=111_000, progress=False).report["episodes"] >= 110_000
    (bytes_before, objects_before), (bytes_after, objects_after) = used
    assert bytes_after < 1.05 * bytes_before
    assert objects_after - objects_before < 5_000
