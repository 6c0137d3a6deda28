"""Remote envs on the inline executor, where the order of their replies is under control."""

import dataclasses

import numpy as np
import pytest

import flowrl_plans
from flowrl import NStepReturns, ParallelRollouts, Policy, RolloutWorkers, SyncGather, Take
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.envs.remote.actors import RemoteEnvs
from flowrl.policies.inference.runner import PolicyRunner
from flowrl.runs.making import make_run
from tests.envs.fakes import KINDS, SEED, STEP
from tests.plans.toys import compilations
from tests.rollout.harness import CountingFromSeven, always, check_layout, make_workers, sample, seeds_by_column

ASYNC = RemoteEnvs(asynchronous=True)


class Timed(InlineExecutor):
    """Replies come in the order of a simulated clock. `seconds(env, n)` is the time of an env's n-th call."""

    def __init__(self, seconds):
        self.now, self._seconds, self._due, self._calls = 0.0, seconds, {}, {}

    def choose(self, waiting, rng, *, idle):
        if ".envs" not in waiting[0].spec.group:
            return super().choose(waiting, rng, idle=idle)
        envs = [actor.spec.index for actor in waiting]
        for env in set(envs) - set(self._due):
            self._calls[env] = call = self._calls.get(env, -1) + 1
            self._due[env] = self.now + self._seconds(env, call)
        first = min(envs, key=self._due.get)
        self.now = self._due.pop(first)
        return envs.index(first)


@pytest.mark.parametrize("envs_per_actor", [1, 2, 3])
def test_lockstep_gives_exactly_the_fragments_of_local_envs(envs_per_actor):
    runs = []
    for remote in (None, RemoteEnvs(envs_per_actor=envs_per_actor)):
        with make_workers(network=CountingFromSeven, remote_envs=remote, random=True) as workers:
            runs.append(sample(workers, 3))
    for local, remote in zip(*runs, strict=True):
        assert sorted(remote.episodes) == sorted(local.episodes)
        assert remote.batch.origins == local.batch.origins
        np.testing.assert_equal(remote.batch.fields, local.batch.fields)


@pytest.mark.parametrize(("kind", "length"), [*((kind, 7) for kind in KINDS), ("plain", 1)])
def test_any_order_of_replies_keeps_the_layout_and_each_columns_memory(kind, length):
    with make_workers(kind, CountingFromSeven, envs=4, remote_envs=ASYNC) as workers:
        fragments = sample(workers, 30, length)
    check_layout(fragments)
    assert [len(seeds) for seeds in seeds_by_column(fragments)] == [1] * 4
    assert len({tuple(fragment.batch.valid.sum(axis=0)) for fragment in fragments}) > 3
    for batch in (fragment.batch for fragment in fragments):
        np.testing.assert_array_equal(batch.state[batch.valid], 7 + batch.obs[:-1][batch.valid, STEP])
        assert batch.valid.any()


def test_a_slow_reset_and_a_slow_env_do_not_hold_up_the_others():
    # A step takes 0.125 s; env 0 takes 5 s to reset, and env 1 is ten times slower.
    clock = Timed(lambda env, call: 5.0 if (env, call) == (0, 0) else 1.25 if env == 1 else 0.125)
    with make_workers(envs=8, kwargs={"length": 1000}, remote_envs=ASYNC, executor=clock) as workers:
        fragments = sample(workers, 8, length=10)
    check_layout(fragments, episode_length=1000)
    steps = sum(fragment.batch.valid.sum(axis=0) for fragment in fragments)
    unhindered = np.array([(clock.now - 5) / 0.125, clock.now / 1.25 - 1, *[clock.now / 0.125 - 1] * 6])
    assert clock.now > 9
    assert np.abs(steps - unhindered).max() <= 1
    assert len(set.union(*seeds_by_column(fragments))) == sum(map(len, seeds_by_column(fragments))) == 8
    assert all(fragment.batch.valid_rows >= 54 for fragment in fragments)


def test_a_step_in_flight_is_kept_and_labelled_with_the_weights_that_chose_it():
    clock = Timed(lambda env, call: 6.5 if env == 0 and call else 1.0)
    with make_workers(envs=2, kwargs={"length": 1000}, remote_envs=ASYNC, executor=clock) as workers:
        fragments = []
        for version in range(5):
            workers.publish(workers.policy.weights_key, always(version))
            fragments += sample(workers, length=4)
    check_layout(fragments, episode_length=1000)
    batches = [fragment.batch for fragment in fragments]
    # Env 0's steps begin at the times 1, 7.5 and 14, and a fragment ends at 5, 9, 13, 17 and 21.
    assert [batch.action[batch.valid[:, 0], 0].tolist() for batch in batches] == [[], [0], [], [1], [3]]
    assert [batch.weights_version for batch in batches] == [0, 0, 2, 1, 3]


def test_n_step_returns_over_padded_columns_lose_no_row():
    with make_workers(remote_envs=ASYNC) as workers:
        batches = [fragment.batch for fragment in sample(workers, 10)]
    summed = list(NStepReturns(n=3, gamma=1.0)(batches))
    assert sum(batch.valid_rows for batch in summed) == sum(batch.valid_rows for batch in batches)
    for batch in summed:
        t, column = np.nonzero(batch.valid)
        ahead = batch.obs[t + batch.steps[t, column], column] - batch.obs[t, column]
        np.testing.assert_array_equal(ahead[:, STEP], batch.reward[t, column])
        assert not ahead[:, SEED].any()


def test_the_policy_acts_for_a_minimum_batch_and_compiles_once(monkeypatch):
    sizes, act = [], PolicyRunner.act

    def counting(*args, ready, **options):
        sizes.append(ready.sum())
        return act(*args, ready=ready, **options)

    monkeypatch.setattr(PolicyRunner, "act", counting)
    workers = make_workers("plain", CountingFromSeven, envs=5, remote_envs=dataclasses.replace(ASYNC, min_batch=3))
    with compilations() as compiled, workers:
        check_layout(sample(workers, 5))
    assert set(sizes[1:]) == {3}
    assert sum("jit(act)" in str(one) for one in compiled) == 1


def test_a_seed_repeats_an_asynchronous_run_when_the_run_is_inline():
    def observations(seed):
        workers = make_workers(remote_envs=ASYNC, executor="ray", seed=seed)
        plan = ParallelRollouts(workers, fragment_length=6) | SyncGather() | Take(3)
        return np.array([batch.obs[..., STEP] for batch in make_run(plan, seed=0, executor="inline").results()])

    np.testing.assert_array_equal(observations(0), observations(0))
    assert not np.array_equal(observations(0), observations(1))


@pytest.mark.parametrize("envs_per_actor", [1, 2])
def test_an_evaluation_begins_afresh_despite_steps_in_flight(envs_per_actor):
    with make_workers(
        remote_envs=dataclasses.replace(ASYNC, envs_per_actor=envs_per_actor), info_keys="seed"
    ) as workers:
        rounds = [workers.call(0, "evaluate", [3, 1, 0], True, 100).result() for _ in range(3)]
    for episodes in rounds:
        assert sorted((episode.env, episode.length) for episode in episodes) == [(0, 5)] * 3 + [(1, 5)]
    assert len({episode.info["seed"] for episodes in rounds for episode in episodes}) == 6


@pytest.mark.parametrize(
    "name", ["ppo", "apex", *(pytest.param(name, marks=pytest.mark.slow) for name in ("appo", "dqn"))]
)
def test_the_built_in_plans_train_on_asynchronous_envs(name, monkeypatch):
    made = RolloutWorkers.__init__

    def remote(self, env, policy: Policy, **options):
        made(self, env, policy, **{**options, "remote_envs": ASYNC})

    monkeypatch.setattr(RolloutWorkers, "__init__", remote)
    plan = getattr(flowrl_plans, name)
    config = {"ppo": "PPOConfig", "appo": "APPOConfig", "dqn": "DQNConfig", "apex": "ApexConfig"}[name]
    small = {"warmup_rows": 64, "batch_size": 16} if name in ("dqn", "apex") else {}
    settings = getattr(flowrl_plans, config)(env="CartPole-v1", envs_per_worker=4, fragment_length=16, **small)
    results = list(make_run(plan(settings) | Take(3), seed=0, executor="inline").results())
    assert 0 < results[0].updates < results[-1].updates
    assert all(np.isfinite(result.metrics["loss"]) for result in results)
