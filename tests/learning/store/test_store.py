"""A store's policies: snapshots, the cache, removal, and saving."""

import collections

import jax
import numpy as np
import pytest

import flowrl
from flowrl import ConfigError, Evaluate, Take, Tap, UpdateTargetNetwork
from flowrl.dataflow.actors.stash import Filed
from tests.envs.multi_agent_fakes import PaysForOne, Staggered, make_store, rollouts, seats_from_data, training
from tests.plans.toys import same


def store_of(count, seats, **options):
    store = make_store(match=seats_from_data, **options)
    for index in range(count - 1):
        store.add(f"p{index}")
    store.match_data = {"seats": seats}
    return store


def test_a_snapshot_never_changes_on_the_driver_or_on_any_worker():
    store = store_of(1, ["policy"])
    with flowrl.start(training(PaysForOne, store, num_workers=2)) as run:
        next(run), next(run), next(run)
        name = store.snapshot("policy")
        frozen = jax.tree.map(np.copy, store.weights(name).params)
        store.match_data = {"seats": ["policy", name]}
        results = [next(run) for _ in range(20)]
        on_workers = run.resources["workers"].call_all("weights", name)
    assert (name, store.roster.frozen, {result.policy for result in results}) == ("policy@3", (name,), {"policy"})
    assert all(same(frozen, params) for params in (store.weights(name).params, *on_workers))
    assert not same(frozen, store.weights("policy").params)


def test_sync_evaluation_targets_and_metrics_touch_no_stashed_policy(monkeypatch):
    store = store_of(100, ["p0"], cache_size=4)
    plan = training(PaysForOne, store, num_workers=2).insert_after("TrainOneStep", UpdateTargetNetwork(store))
    plan |= Evaluate(store, rollouts(PaysForOne, store, name="eval_workers").actors, every_updates=5, episodes=1)
    with flowrl.start(plan) as run:
        for index in range(12):  # So that some have been trained, and stashed.
            store.match_data = {"seats": [f"p{index}"]}
            while next(run).policy != f"p{index}":
                pass
        store.match_data = {"seats": ["p0", "p50"]}
        for _ in range(20):
            next(run)
        before, read, get = run.report(), [], Filed.get
        monkeypatch.setattr(Filed, "get", lambda self: read.append(get(self)) or read[-1])
        trained = collections.Counter(next(run).policy for _ in range(60))
        after = run.report()
        assert len(store.cached()) == 4
        assert all(len(cached) == 4 for cached in run.resources["workers"].call_all("cached"))
    counters = ("policy_loads", "policy_evictions", "worker_policy_loads", "worker_policy_evictions")
    assert all(after[name] == before[name] > 0 for name in counters)
    assert trained.keys() == {"p0", "p50"}
    assert after["target_updates"] - before["target_updates"] == 60
    assert all(isinstance(value, flowrl.Weights) and value.version > 5 for value in read)  # Only the two in use.
    one_policy = sum(leaf.nbytes for leaf in store.weights("p0").params.values())
    # In each of 15 rounds, two workers fetch at most the two policies that they play.
    assert 0 < after["weights_bytes_sent"] - before["weights_bytes_sent"] <= 15 * 2 * 2 * one_policy


def test_eviction_keeps_the_optimizer_and_the_target():
    def trained(cache_size):
        store = store_of(3, ["policy", "p0", "p1"], cache_size=cache_size)
        plan = training(Staggered, store).insert_after("TrainOneStep", UpdateTargetNetwork(store, every_updates=3))
        report = flowrl.train(plan, stop_updates=40, progress=False).report
        return [saved["learner"] for saved in store.get_state()["policies"]], report.get("policy_evictions", 0)

    (evicted, evictions), (kept, none) = trained(1), trained(3)
    assert (evictions > 20, none) == (True, 0)
    assert same(evicted, kept)


def test_a_policy_that_is_removed_plays_its_episode_out_and_is_not_trained_again():
    def everyone(agents, rng, roster):
        return dict.fromkeys(agents, roster.trainable[0])

    store = make_store(match=everyone)
    store.add("next")
    with flowrl.start(training(Staggered, store, length=1)) as run:
        next(run)
        store.remove("policy")
        results = [next(run) for _ in range(30)]
        assert run.resources["workers"].call_all("cached") == [["next"]]
        assert run.report()["rows_dropped"] == 2
        with pytest.raises(ConfigError, match="was removed"):
            store.add("policy")
    first, second, *_ = [episode for result in results for episode in result.episodes]
    assert [({seat[1] for seat in one.seats}, one.length) for one in (first, second)] == [
        ({"policy"}, 6),
        ({"next"}, 6),
    ]
    assert {result.policy for result in results} == {"next"}


def test_policies_that_a_run_added_or_removed_come_back_and_each_can_be_exported_or_start_a_new_run(tmp_path):
    def build():
        store = store_of(3, ["policy", "p0"], cache_size=1)
        store.add("dice", script=flowrl.random_script)
        return store, training(PaysForOne, store)

    def change(result):
        if store.updates == 5:
            store.snapshot("p0", name="old"), store.remove("p1"), store.add("late", trainable=False)

    store, plan = build()
    flowrl.train(plan | Tap(change), stop_updates=10, run_dir=tmp_path, progress=False)
    resumed, plan = build()
    flowrl.train(plan, stop_updates=10, run_dir=tmp_path, resume=True, progress=False)
    assert resumed.roster == store.roster
    assert (store.roster.trainable, store.roster.frozen) == (("policy", "p0"), ("old", "late"))
    for before, after in zip(store.get_state()["policies"], resumed.get_state()["policies"], strict=True):
        assert same(before, after)
    assert [flowrl.load_policy(tmp_path, policy=name).updates for name in ("p0", "old", "late")] == [5, 2, 0]
    with pytest.raises(ConfigError, match="several policies; choose one of policy, p0, old, late"):
        flowrl.load_policy(tmp_path)

    fresh, plan = build()
    flowrl.train(plan | Take(0), init_from=tmp_path, progress=False)
    assert (fresh.updates_of("p0"), same(fresh.weights("p0").params, store.weights("p0").params)) == (0, True)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda store: store.add("policy"), "already has a policy"),
        (lambda store: store.add("a/b"), "without '/'"),
        (lambda store: store.add("new", like="polcy"), "did you mean 'policy'"),
        (lambda store: store.remove("nobody"), "has no policy 'nobody'"),
        (lambda store: store.snapshot("policy"), "is not running"),
    ],
)
def test_a_misuse_is_refused(misuse, message):
    with pytest.raises(ConfigError, match=message):
        misuse(make_store())
