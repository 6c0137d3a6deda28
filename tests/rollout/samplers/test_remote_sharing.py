"""Several remote envs on one actor, on the inline executor."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_equal

import flowrl
from flowrl import ConfigError, EnvFactory, PolicyStore, RemoteEnvs, RolloutWorkers, StageError
from flowrl.envs.remote.hosted import ActorEnvs
from flowrl_plans import PPOConfig, ppo
from tests.envs.fakes import KINDS, LEVEL, Counter, events
from tests.envs.multi_agent_fakes import Staggered
from tests.envs.test_info_fields import Costly, CostlyInTurns, CostlyTogether
from tests.envs.test_wrappers import pay_one
from tests.plans.toys import Linear
from tests.rollout.harness import (
    CountingFromSeven,
    Greedy,
    check_layout,
    episodes_of,
    make_policy,
    make_workers,
    restarts_in,
    sample,
    seeds_by_column,
)
from tests.rollout.samplers.test_remote import Timed

PAIRS = RemoteEnvs(asynchronous=True, envs_per_actor=2)


def assert_same_as_local(env, make_acting, **options):
    runs = []
    for remote in (None, RemoteEnvs(envs_per_actor=2)):
        settings = {"envs_per_worker": 3, "remote_envs": remote, "executor": "inline", **options}
        with RolloutWorkers(env, make_acting(), **settings) as workers:
            fragments = sample(workers, 3, length=6)
        runs.append(([batch.fields for one in fragments for batch in one.batches], sorted(episodes_of(fragments))))
    assert runs[0][0]
    assert runs[0][1]
    assert_equal(*runs)


def test_wrappers_and_info_fields_give_the_fragments_of_local_envs():
    assert_same_as_local(EnvFactory(Costly, wrappers=[pay_one], info_fields=["cost"]), make_policy)


@pytest.mark.parametrize("maker", [CostlyTogether, CostlyInTurns])
def test_many_agents_give_the_fragments_of_local_envs(maker):
    env = EnvFactory(maker, info_fields=["cost"])
    spaces = next(iter(env.agent_spaces.values()))
    assert_same_as_local(env, lambda: PolicyStore(flowrl.Policy(spaces, Linear, exploration=Greedy())))


def test_one_call_steps_all_the_envs_of_an_actor(monkeypatch):
    calls, step = [], ActorEnvs.step
    monkeypatch.setattr(ActorEnvs, "step", lambda self, actions: calls.append(tuple(actions)) or step(self, actions))
    with make_workers(envs=5, remote_envs=RemoteEnvs(envs_per_actor=2)) as workers:
        sample(workers, length=8)
    assert sorted(map(sorted, calls)) == [[0, 1]] * 8 + [[2, 3]] * 8 + [[4]] * 8


@pytest.mark.parametrize("kind", KINDS)
def test_any_order_of_replies_keeps_each_env_in_its_column(kind):
    with make_workers(kind, CountingFromSeven, envs=5, remote_envs=PAIRS) as workers:
        fragments = sample(workers, 20, length=7)
    check_layout(fragments)
    seeds = seeds_by_column(fragments)
    assert len(set.union(*seeds)) == sum(map(len, seeds)) == 5
    assert len({tuple(fragment.batch.valid.sum(axis=0)) for fragment in fragments}) > 3


def test_a_slow_reset_and_a_slow_env_hold_up_only_those_on_their_actors():
    # A call takes 0.125 s; actor 0 takes 5 s to reset, and actor 1 is ten times slower.
    clock = Timed(lambda actor, call: 5.0 if (actor, call) == (0, 0) else 1.25 if actor == 1 else 0.125)
    with make_workers(envs=8, kwargs={"length": 1000}, remote_envs=PAIRS, executor=clock) as workers:
        fragments = sample(workers, 8, length=10)
    check_layout(fragments, episode_length=1000)
    steps = sum(fragment.batch.valid.sum(axis=0) for fragment in fragments)
    unhindered = np.repeat([(clock.now - 5) / 0.125, clock.now / 1.25 - 1, *[clock.now / 0.125 - 1] * 2], 2)
    assert clock.now > 9
    assert np.abs(steps - unhindered).max() <= 1
    assert all(fragment.batch.valid_rows >= 36 for fragment in fragments)


@pytest.mark.parametrize("at", [3, 5, "reset", "autoreset"])
def test_an_env_that_raises_is_restarted_alone_and_its_neighbour_loses_no_step(at, tmp_path):
    kwargs = {"folder": tmp_path, "fault": "raise", "at": at}
    with make_workers(envs=4, kwargs=kwargs, on_env_error="restart", remote_envs=PAIRS) as workers:
        workers.set_env_params(level=9)
        fragments = sample(workers, 8, length=3)
    check_layout(fragments)
    assert restarts_in(fragments) == 1
    assert sorted(map(len, seeds_by_column(fragments))) == [1, 1, 1, 1 if at == "reset" else 2]
    assert len({line["seed"] for line in events(tmp_path, "seeded")}) == 5
    assert (fragments[-1].batch.obs[..., LEVEL] == 9).all()
    assert sorted(e["id"] for e in events(tmp_path, "closed")) == sorted(e["id"] for e in events(tmp_path, "made"))


def test_agents_keep_their_episodes_when_an_env_beside_theirs_is_restarted():
    class Crashes(Staggered):
        def __init__(self, env_index):
            super().__init__()
            self.doomed = env_index == 0

        def step(self, actions):
            if self.doomed and self.steps == 3:
                raise RuntimeError("the simulator crashed")
            return super().step(actions)

    env = EnvFactory(Crashes)
    store = PolicyStore(flowrl.Policy(env.agent_spaces["agent_0"], Linear, exploration=Greedy()))
    options = {"envs_per_worker": 2, "remote_envs": PAIRS, "on_env_error": "restart", "executor": "inline"}
    with RolloutWorkers(env, store, **options) as workers:
        fragments = sample(workers, 4, length=7)
    assert restarts_in(fragments) == 7
    assert [(one.env, one.length, one.total_reward) for one in episodes_of(fragments)] == [(1, 6, 34)] * 4


def test_an_error_names_its_env_and_those_made_before_it_are_closed(tmp_path):
    def make(env_index):
        return Counter(folder=tmp_path, fault="raise" if env_index == 3 else None, once=False)

    start = functools.partial(RolloutWorkers, policy=make_policy(), envs_per_worker=4, executor="inline")
    with start(make, remote_envs=PAIRS) as workers, pytest.raises(StageError, match=r"(?s)envs\[3\].*crashed"):
        sample(workers, 4)
    with (
        pytest.raises(StageError, match="ZeroDivisionError"),
        start(lambda env_index: make(env_index // (env_index != 1)), remote_envs=PAIRS),
    ):
        pass
    assert sorted(e["id"] for e in events(tmp_path, "closed")) == sorted(e["id"] for e in events(tmp_path, "made"))


def test_the_setting_reaches_training_and_evaluation_which_may_have_fewer_envs():
    config = PPOConfig(remote_envs="async", remote_envs_per_actor=8, eval_every_updates=1, eval_episodes=3)
    resources = ppo(config).resources
    assert [resources[name].remote_envs.envs_per_actor for name in ("workers", "eval_workers")] == [8, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RemoteEnvs(envs_per_actor=0), "envs_per_actor"),
        (lambda: make_workers(envs=3, remote_envs=RemoteEnvs(envs_per_actor=4)), "cannot have 4.*envs_per_worker=3"),
        (lambda: PPOConfig(remote_envs_per_actor=2), "no effect, because remote_envs is off"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_the_limits_count_actors_and_not_envs(monkeypatch):
    monkeypatch.setattr("flowrl.limits.machine_bytes", lambda: 10**10)
    make_workers(envs=1000, executor="ray", remote_envs=RemoteEnvs(envs_per_actor=100)).check()
    with pytest.raises(ConfigError, match="500 actors"):
        make_workers(envs=1000, executor="ray", remote_envs=RemoteEnvs(envs_per_actor=2)).check()
