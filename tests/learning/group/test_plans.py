"""Whole plans, and every way of cutting a batch, on two learners and on one."""

import contextlib
import itertools
import os

import gymnasium as gym
import jax
import numpy as np
import optax
import pytest

import flowrl
import flowrl_plans
from benchmarks.learner_group import bytes_per_row
from flowrl import ConfigError, Learner, LearnerGroup, Placement, Take
from flowrl.learning.group import rows
from flowrl.learning.group.rows import ReferencedBatch
from flowrl.replay.shard import shard_of
from tests.learning import on_devices
from tests.learning.group.toys import SPACES, Stateful, assert_close, assert_members_identical, make_learner
from tests.plans.toys import Linear, counters, linear_for, make_plan

slow = pytest.mark.slow


def make(name, **settings):
    settings = {"env": counters(plan=name)[0], "network": linear_for(name), "optimizer": optax.sgd(0.01), **settings}
    return make_plan(name, executor="ray", **settings)


@slow
@pytest.mark.parametrize(("name", "workers"), [("ppo", 2), ("ppo", 0), ("dqn", 0), ("sac", 0), ("r2d2", 0)])
def test_a_config_learns_alike_on_two_learners_and_on_one(ray, name, workers):
    settings = {"num_workers": workers, "envs_per_worker": 3, "normalize_obs": True, "normalize_rewards": True}
    settings |= {"batch_size": 24 if name == "r2d2" else 18, "epochs": 2, "minibatches": 3, "updates_per_sample": 2}
    plans = [make(name, num_learners=count, **settings) for count in (1, 2)]
    assert plans[0].stage_names == plans[1].stage_names
    one, two = ([(result.updates, result.metrics, result.outputs) for result in plan | Take(4)] for plan in plans)
    assert_close(one, two)
    alone, group = (plan.resources["learner"] for plan in plans)
    assert (type(alone), type(group)) == (Learner, LearnerGroup)
    assert np.abs(alone.weights().params["actor"]).max() > 0
    assert_close(alone.get_state(), group.get_state())


@slow
@pytest.mark.parametrize(("case", "count", "devices"), [("blocks", 3, 1), ("column_minibatches", 2, 2)])
def test_three_members_or_two_devices_in_each_make_the_same_updates(ray, monkeypatch, case, count, devices):
    monkeypatch.setattr(rows, "MIN_PIECE_BYTES", 1)
    options, blocks = on_devices.CASES[case]
    alone, member = (
        Learner(flowrl.Policy(SPACES, Linear), optimizer=optax.sgd(0.1), num_devices=each, **options)
        for each in (1, devices)
    )
    group = LearnerGroup(member, num_learners=count)
    group.members.env_vars["JAX_NUM_CPU_DEVICES"] = str(devices)
    with alone, group:
        for learner in (alone, group):
            learner.keep_target(every_updates=2, tau=1.0)
        for _ in range(2):
            assert_close(*(learner.train(on_devices.make_batch(blocks)) for learner in (alone, group)))
        assert_close(alone.get_state(), assert_members_identical(group))


@slow
def test_statistics_and_dropout_are_those_of_the_whole_batch(ray):
    def fit(model, batch, context):
        q = flowrl.unroll(model, batch, training=True).q
        return (q[..., 0] - batch.reward) ** 2, {}, {"q": q}

    obs = np.full((2, 4, 2), 1000, np.float32)
    obs[0, 0], obs[0, 3] = 0, 10  # Each member has one valid row.
    known = flowrl.Batch(obs=obs, reward=np.ones((1, 4), np.float32), valid=[[1, 0, 0, 1]])
    alone, member = (Learner(flowrl.Policy(SPACES, Stateful), fit, optax.sgd(0.01), num_devices=1) for _ in range(2))
    with alone, LearnerGroup(member, num_learners=2) as group:
        for batch in (on_devices.make_batch(1), on_devices.make_batch(1), known):
            assert_close(alone.train(batch), group.train(batch))
        params = assert_members_identical(group)["params"]
        assert_close((params["norm/mean"], params["norm/var"]), (np.full(2, 5), np.full(2, 25)))
        assert_close(jax.device_get(alone.state.params), params)


@slow
def test_td_errors_go_back_to_the_shard_and_the_row_that_they_are_for(ray):
    def reward_as_error(model, batch, context):
        return flowrl.unroll(model, batch).q.sum(-1) * 0, {}, {"td_error": batch.reward}

    class Shards(flowrl.ReplayBuffer):
        def call(self, index, method, *args):
            if method == "update_priorities":
                sent.append((index, *args[:2]))
            return super().call(index, method, *args)

    sent, replay = [], Shards(64, warmup_rows=16, priority_alpha=1.0, num_shards=2)
    group = LearnerGroup(Learner(flowrl.Policy(SPACES, Linear), reward_as_error, optax.sgd(0.1)), num_learners=2)
    rewards = np.arange(1.0, 17, dtype=np.float32).reshape(2, 8, 1)
    stored = [flowrl.Batch(obs=np.zeros((9, 1, 2), np.float32), reward=reward) for reward in rewards]
    train = flowrl.Replay(replay, batch_size=6, updates_per_sample=2) | flowrl.SyncGather()
    train = train | flowrl.TrainOneStep(group) | flowrl.UpdatePriorities(replay)
    plan = flowrl.Concurrently(store=flowrl.Stream(stored) | flowrl.StoreToReplay(replay), train=train)
    reward_of = {}
    for result in itertools.islice(plan, 8):
        assert isinstance(result.batch, ReferencedBatch)
        reward_of |= zip(result.batch.replay_id.ravel().tolist(), result.batch.reward.ravel().tolist(), strict=True)
    assert {shard for shard, _, _ in sent} == {0, 1}
    for shard, ids, errors in sent:
        assert set(shard_of(ids).tolist()) == {shard}
        assert errors.tolist() == [reward_of[one] for one in ids.tolist()]


@slow
def test_members_normalize_by_the_observations_of_all_workers(ray, tmp_path):
    class Alternating(gym.Env):
        """Shows 0 and 2 in the first worker that resets one, and 10 and 12 in the other."""

        observation_space, action_space, steps = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2), 0

        def reset(self, *, seed=None, options=None):
            if os.getpid() != driver:
                with contextlib.suppress(FileExistsError):
                    os.symlink(str(os.getpid()), tmp_path / "first")
            self.base = 0 if os.getpid() == driver else 10 * (os.readlink(tmp_path / "first") != str(os.getpid()))
            return np.full(1, self.base, np.float32), {}

        def step(self, action):
            self.steps += 1
            return np.full(1, self.base + self.steps % 2 * 2, np.float32), 0.0, False, False, {}

    def report_obs(model, batch, context):
        return flowrl.unroll(model, batch).value * 0, {}, {"obs": batch.obs[:-1, :, 0]}

    driver = os.getpid()
    settings = {"num_workers": 2, "envs_per_worker": 1, "fragment_length": 2, "normalize_obs": True}
    plan = make("a2c", env=Alternating, loss=report_obs, num_learners=2, **settings)
    with flowrl.start(plan) as run:
        next(run)
        moments = plan.resources["policy"].moments["obs"]
        assert (moments.samples, moments.mean.item(), moments.variance.item()) == (4, 6, 26)
        assert_close(np.sort(next(run).outputs["obs"], axis=None), (np.array([0, 2, 10, 12]) - 6) / 26**0.5)


@slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["appo", "apex"])
def test_no_training_rows_pass_the_driver(ray, name):
    received, row_bytes = bytes_per_row(name, learners=2)
    assert received < row_bytes / 100


def test_one_learner_is_a_plain_learner_with_no_actors():
    plan = flowrl_plans.appo(flowrl_plans.APPOConfig(env="CartPole-v1", num_learners=1))
    assert (type(plan.resources["learner"]), list(plan.resources)) == (Learner, ["policy", "workers", "learner"])


def test_under_the_inline_executor_a_group_trains_in_the_driver():
    plans = [make("ppo", num_learners=count) | Take(2) for count in (1, 2)]
    one, two = ([result.metrics for result in flowrl.start(plan, executor="inline")] for plan in plans)
    assert one == two


def test_an_actor_that_is_placed_beside_a_group_goes_beside_its_members():
    group = LearnerGroup(make_learner(), num_learners=2)
    assert Placement(beside=group).beside is group.members


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("a3c", {}, "ApplyGradients: a group of learners shares the work of computing gradients"),
        ("ppo", {"env": "flowrl/TwoCartPoles-v1"}, "this env has many agents"),
        ("league", {"env": "flowrl/TwoCartPoles-v1"}, "keeps its policies in a PolicyStore"),
        ("ppo_dqn", {"env": "flowrl/TwoCartPoles-v1"}, "keeps its policies in a PolicyStore"),
        ("appo", {"prefetch_batches": 1}, "set prefetch_batches to 0"),
        ("ppo", {"executor": "inline"}, "each learner needs a process"),
        ("ppo", {"num_learners": 1, "gpus_per_learner": 1}, "because num_learners is 1"),
        ("ppo", {"num_learners": 1000}, "1,000 actors of 150.0 MB each need"),
    ],
)
def test_a_plan_that_a_group_cannot_serve_is_refused_before_anything_starts(monkeypatch, name, settings, reason):
    monkeypatch.setattr(flowrl.RayExecutor, "open", lambda self: pytest.fail("Ray was started"))
    monkeypatch.setattr("flowrl.limits.machine_bytes", lambda: 10**10)
    function = getattr(flowrl_plans, name)
    config_class = getattr(flowrl_plans, function.__annotations__["config"].__name__)
    with pytest.raises(ConfigError, match=reason):
        flowrl.start(function(config_class(**{"env": "CartPole-v1", "num_learners": 2, **settings})))


def test_a_group_refuses_a_learner_whose_own_methods_it_would_not_run():
    class Own(Learner):
        pass

    with pytest.raises(ConfigError, match="not a Own, whose own methods"):
        LearnerGroup(Own(flowrl.Policy(SPACES, Linear), flowrl.DQNLoss(), optax.sgd(1.0)), num_learners=2)
