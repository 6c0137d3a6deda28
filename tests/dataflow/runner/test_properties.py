"""Random plans under random arrival orders, against plain lists as the model."""

import collections
import itertools

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import flowrl
from flowrl import AsyncGather, Chunk, Concurrently, Filter, Flatten, Fork, Map, Prefetch, RoundRobin, Stream, Take
from flowrl.dataflow.plan.step import walk
from flowrl.dataflow.runner.gathers import RunningAsyncGather, RunningGather
from flowrl.dataflow.runner.pipeline import NOTHING
from flowrl.dataflow.runner.run import Run
from flowrl.testing import FakeLearner, FakeWorkers, run_plan
from flowrl.testing.arrivals import Arrivals
from tests.dataflow.parts import Numbered, group

examples = settings(
    max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
seeds = st.integers(0, 1000)
gathers = st.one_of(st.builds(flowrl.SyncGather), st.builds(AsyncGather, st.integers(1, 3)))


def chained(parts):
    def model(items):
        for _, part in parts:
            items = part(items)
        return items

    operator = Map(lambda item: item)
    for part, _ in parts:
        operator |= part
    return operator, model


def forked(branches):
    operator = Fork(**{f"b{index}": part for index, (part, _) in enumerate(branches)})
    return operator, lambda items: [output for _, model in branches for output in model(items)]


def stages(*more):
    """Operators, each with a function on lists that yields the same items, in some order."""
    simple = st.one_of(
        st.integers(1, 4).map(lambda size: (Chunk(size) | Flatten(), list)),
        st.integers(1, 4).map(lambda size: (flowrl.Shuffle(size), list)),
        st.just((Filter(lambda item: item[1] % 3), lambda items: [item for item in items if item[1] % 3])),
        st.just((Map(lambda item: [item, item]) | Flatten(), lambda items: items * 2)),
        *more,
    )
    return st.recursive(
        simple,
        lambda inner: st.lists(inner, max_size=3).map(chained) | st.lists(inner, min_size=1, max_size=2).map(forked),
        max_leaves=4,
    )


def limited(count):
    return Map(lambda _: ("taken", 1)) | Take(count), lambda items: [("taken", 1)] * min(count, len(items))


STAGES = stages(st.integers(0, 6).map(limited))


@st.composite
def plans(draw, names=None, depth=0):
    """A finite plan, and the items that it must yield."""
    names = names or itertools.count()
    name, kind = f"s{next(names)}", draw(st.sampled_from(["actors", "list", "merge", "merge"][: 4 if depth < 2 else 2]))
    if kind == "list":
        items = [(name, n) for n in range(draw(st.integers(0, 6)))]
        plan = Stream(items)
    elif kind == "actors":
        lengths = draw(st.lists(st.integers(0, 5), min_size=1, max_size=3))
        operator, model = draw(STAGES)
        tagged = Numbered(group(len(lengths), name=name), lengths) | Map(lambda item: (f"{name}.{item[0]}", item[1]))
        plan = tagged | operator | draw(gathers)
        items = [item for shard, n in enumerate(lengths) for item in model([(f"{name}.{shard}", i) for i in range(n)])]
    else:
        branches = {f"b{index}": draw(plans(names, depth + 1)) for index in range(draw(st.integers(1, 3)))}
        weights = st.fixed_dictionaries(dict.fromkeys(branches, st.integers(1, 3)))
        schedule = draw(st.none() | weights.map(lambda given: RoundRobin(**given)))
        plan = Concurrently(**{key: branch for key, (branch, _) in branches.items()}, schedule=schedule)
        items = [item for _, own in branches.values() for item in own]
    if draw(st.booleans()) and not any(stage.endswith("SyncGather") for stage in plan.stage_names):
        plan |= Prefetch(draw(st.integers(1, 3)))
    operator, model = draw(STAGES)
    return plan | operator, model(items)


@examples
@given(plans(), seeds)
def test_nothing_is_lost_or_repeated_and_requests_stay_bounded(described, seed):
    plan, expected = described
    results = []
    with Run(plan.stages, seed=seed) as run:  # With no executor given, a Prefetch of lists has a real thread.
        limits = {name: getattr(step, "max_in_flight", 0) for name, step in walk(plan.stages)}
        while not run.done:
            if (item := run.advance()) is not NOTHING:
                results.append(item)
            for running in run.assembly.sources:
                if isinstance(running, RunningGather) and not running.ended:
                    most = limits[running.node.name] * running.actors.count
                    assert running.arrived - running.delivered <= most
                    assert running.in_flight <= (most if isinstance(running, RunningAsyncGather) else 1)
    assert collections.Counter(results) == collections.Counter(expected)


@examples
@given(plans(), seeds)
def test_with_faults_a_plan_still_ends_and_repeats_under_its_seed(described, seed):
    plan, expected = described
    results = run_plan(plan, seed=seed, fault_rate=0.1)
    assert results == run_plan(plan, seed=seed, fault_rate=0.1)
    assert set(results) == set(expected)  # A replacement starts its shard again, so items may come twice.


@examples
@given(st.integers(1, 4), gathers, seeds, st.sampled_from([0.0, 0.2]))
def test_each_life_of_an_actor_is_heard_in_order_with_weights_of_bounded_age(count, gather, seed, fault_rate):
    learner = FakeLearner()
    workers = FakeWorkers(learner.policy, num_workers=count)
    plan = flowrl.ParallelRollouts(workers, fragment_length=2) | gather | flowrl.TrainOneStep(learner)
    lives = collections.defaultdict(list)
    for result in run_plan(
        plan | flowrl.BroadcastWeights(learner, workers) | Take(25), seed=seed, fault_rate=fault_rate
    ):
        (origin,) = result.batch.origins
        updates = lives[origin.worker, origin.restart]
        assert origin.first_row == 2 * len(updates)
        if len(updates) >= gather.max_in_flight:
            assert origin.weights_version >= updates[-gather.max_in_flight]
        updates.append(result.updates)


@examples
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 3), gathers, gathers, st.booleans()),
    st.tuples(st.sampled_from([0.5, 1.0, 3.0]), st.integers(1, 12), st.integers(0, 30)),
    seeds,
    st.sampled_from([0.0, 0.05, 0.15]),
)
def test_replay_ratio_holds_and_never_deadlocks_when_shards_and_workers_are_lost(wiring, sizes, seed, fault_rate):
    (num_workers, num_shards, collect_gather, train_gather, on_workers), (ratio, batch_size, warmup) = wiring, sizes
    workers = FakeWorkers(num_workers=num_workers, episode_length=1000)
    replay = flowrl.ReplayBuffer(600, warmup_rows=warmup, num_shards=num_shards, max_restarts=10_000)
    workers.max_restarts = 10_000
    rollouts, store = flowrl.ParallelRollouts(workers, fragment_length=4), flowrl.StoreToReplay(replay)
    plan = Concurrently(
        collect=rollouts | store | collect_gather if on_workers else rollouts | collect_gather | store,
        train=flowrl.Replay(replay, batch_size=batch_size) | train_gather,
        schedule=flowrl.ReplayRatio(replay, rows_per_env_step=ratio),
    )
    arrivals = Arrivals([workers, replay], seed=seed, order=(), fault_rate=fault_rate)
    one_round = 8 * num_workers * collect_gather.max_in_flight
    slack = num_shards * batch_size * (train_gather.max_in_flight + 1) + ratio * one_round
    for count, _ in enumerate(Run((plan | Take(20)).stages, executor=arrivals).results(), 1):
        if not replay.restarts:
            earned = sum(ratio * max(0, rows - warmup / num_shards) for rows in replay.stored_rows)
            assert 0 <= earned - count * batch_size + 1e-9 <= slack * train_gather.max_in_flight + slack
    assert count == 20
