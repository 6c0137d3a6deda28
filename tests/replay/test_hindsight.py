import contextlib
import functools
import pickle

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from flowrl import (
    ActorCritic,
    Batch,
    ConfigError,
    EnvFactory,
    Hindsight,
    JaxEnv,
    NStepReturns,
    ParallelRollouts,
    Policy,
    RemoteEnvs,
    ReplayBuffer,
    RolloutWorkers,
    StoreToReplay,
    SyncGather,
    WiringError,
    train,
)
from flowrl.batch import Origin
from flowrl.replay.hindsight.routing import split_by_env
from flowrl_plans import ApexConfig, DQNConfig, R2D2Config, apex, dqn, r2d2

OLD_GOAL = -5.0


class Counter(gym.Env):
    """Achieves 1, 2, 3, 4. Its functions take one row at a time."""

    observation_space = gym.spaces.Dict(
        {key: gym.spaces.Box(-9, 1e6, (1,)) for key in ("achieved_goal", "desired_goal")}
    )
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        obs, info = self.observe(), {"cost": float(self.count)}
        return obs, self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info), False, self.count == 4, info

    def observe(self):
        return {"achieved_goal": np.float32([self.count]), "desired_goal": np.float32([OLD_GOAL])}

    def compute_reward(self, achieved, desired, info):
        return 0.0 if achieved[0] == desired[0] else -1.0


class Ending(Counter):
    def compute_terminated(self, achieved, desired, info):
        return bool(achieved[0] == desired[0])


class Difference(Counter):
    def compute_reward(self, achieved, desired, info):
        return (achieved - desired)[..., 0]


class Costly(Counter):
    def compute_reward(self, achieved, desired, info):
        return -info.get("cost", 0.0)


def stream(episodes, length, *, worker=0, restart=0, terminated=False):
    """One env's fragments. Each episode lists what its observations achieve. The old reward is 99."""
    achieved = np.float32([goal for episode in episodes for goal in episode])
    first = np.array([not index for episode in episodes for index in range(len(episode))])
    ends = np.roll(first, -2)
    for start in range(0, len(achieved) - 1, length):
        frames = slice(start, start + length + 1)
        rows = slice(start, min(start + length, len(achieved) - 1))
        goals = achieved[frames, None, None]
        yield Batch(
            obs={"achieved_goal": goals, "desired_goal": np.full_like(goals, OLD_GOAL)},
            reward=np.full((len(goals) - 1, 1), 99, np.float32),
            is_first=first[frames, None],
            valid=~first[1:][rows, None],
            origins=[Origin(worker, restart, range(1), start, 0)],
            **{"terminated" if terminated else "truncated": ends[rows, None]},
        )


@contextlib.contextmanager
def filled(fragments, env=Counter, *, n=1, capacity=100, shards=1, alpha=0.0, **settings):
    hindsight = Hindsight(env, **{"share": 1.0, "gamma": 0.5, **settings})
    with ReplayBuffer(
        capacity, hindsight=hindsight, num_shards=shards, executor="inline", priority_alpha=alpha
    ) as replay:
        list((NStepReturns(n, 0.5) | StoreToReplay(replay))(fragments))
        yield replay


def sample(replay, shard=0, rows=600):
    return replay.call(shard, "sample", rows).result()


def pairs(batch):
    """What each row started from, with its goal."""
    assert_array_equal(*batch.obs["desired_goal"])
    return set(zip(*(batch.obs[key][0, :, 0].tolist() for key in ("achieved_goal", "desired_goal")), strict=True))


def row(batch, start, goal):
    """The reward, discount, next achieved goal and flags of such a row."""
    found = (batch.obs["achieved_goal"][0, :, 0] == start) & (batch.obs["desired_goal"][0, :, 0] == goal)
    at = np.flatnonzero(found)[0]
    flags = batch.terminated[0, at], batch.truncated[0, at]
    return batch.reward[0, at], batch.discount[0, at], batch.obs["achieved_goal"][1, at, 0], *flags


def future(*episodes):
    return {(start, goal) for steps in episodes for at, start in enumerate(steps) for goal in steps[at + 1 :]}


EPISODES = [range(start, start + 5) for start in range(0, 60, 10)]


@pytest.mark.parametrize("alpha", [0.0, 1.0])
@pytest.mark.parametrize(("length", "n"), [(1, 1), (2, 1), (3, 1), (1, 3), (3, 3)])
def test_future_goals_come_from_later_in_the_same_episode_after_the_ring_has_wrapped(length, n, alpha):
    with filled(whole(EPISODES, length), n=n, capacity=16, alpha=alpha) as replay:
        seen = pairs(sample(replay))
    oldest = min(seen)[0]
    assert 20 < oldest < 50
    assert seen == {pair for pair in future(*EPISODES) if pair[0] >= oldest}


def whole(episodes, length, **options):
    """Fragments of one length: the last is padded with filler."""
    rows = sum(map(len, episodes)) - 1
    return stream([*episodes, *[[0]] * (-rows % length)], length, **options)


def test_the_episode_strategy_takes_earlier_goals_but_no_overwritten_ones():
    with filled(stream(EPISODES[:2], 1), capacity=8, strategy="episode") as replay:
        seen = pairs(sample(replay))
    first = {(start, goal) for start in (2, 3) for goal in (3, 4)}
    assert seen == first | {(start, goal) for start in range(10, 14) for goal in range(11, 15)}


def test_three_step_returns_stop_where_the_new_goal_is_reached():
    with filled(stream([range(5)], 2), Ending, n=3) as replay:
        batch = sample(replay)
    assert row(batch, 0, 2) == (-1, 0, 2, False, False)
    assert row(batch, 0, 1) == (0, 0, 1, True, False)
    assert row(batch, 0, 3) == (-1.5, 0, 3, False, False)
    assert row(batch, 0, 4) == (-1.75, 0.125, 3, False, False)


def test_an_end_at_the_old_goal_is_recomputed_only_where_the_env_can():
    with filled(stream([range(5)], 2, terminated=True), Ending, n=3, strategy="episode") as replay:
        assert row(sample(replay), 3, 1) == (-1, 0.5, 4, False, True)
    with filled(stream([range(5)], 2, terminated=True), n=3, strategy="episode") as replay:
        batch = sample(replay)
    assert row(batch, 3, 1) == (-1, 0, 4, True, False)
    assert row(batch, 0, 2) == (-1.25, 0.125, 3, False, False)


@pytest.mark.parametrize(("clip_rewards", "reward"), [(False, -2), (True, -1)])
def test_the_reward_is_of_the_next_achieved_goal_and_final_takes_the_last(clip_rewards, reward):
    def wrapped():
        return gym.wrappers.TimeLimit(Difference(), 9)

    with filled(stream([range(4)], 1), wrapped, strategy="final", clip_rewards=clip_rewards) as replay:
        for _ in range(2):  # Row by row, and then all at once.
            batch = sample(replay)
            assert pairs(batch) == {(0, 3), (1, 3), (2, 3)}
            assert row(batch, 0, 3)[0] == reward


def test_final_waits_for_the_end_of_the_episode():
    with filled(list(stream([range(5)], 2))[:1], strategy="final") as replay:
        assert pairs(sample(replay)) == {(0, OLD_GOAL), (1, OLD_GOAL)}


def test_stored_rows_do_not_change_and_a_share_of_samples_keeps_its_goal():
    with filled(stream([range(5)], 2), Ending, share=0.8) as replay:
        before = replay.get_state()
        batch = sample(replay, rows=2000)
        assert_equal(replay.get_state(), before)
    kept = batch.obs["desired_goal"][0, :, 0] == OLD_GOAL
    assert_array_equal(batch.reward[0] == 99, kept)
    assert_allclose(kept.mean(), 0.2, atol=0.03)


@pytest.mark.parametrize("n", [1, 3])
def test_no_goal_crosses_a_lost_worker_or_a_dropped_fragment(n):
    alike = [0, 1, 2, 3, 2, 5, 6]  # The observations on both sides of the gap are equal.
    first, _, third = stream([alike], 2)
    with filled([first, third], n=n) as replay:
        assert pairs(sample(replay)) == future([0, 1, 2], [2, 5, 6])
    *_, replaced = stream([[0, 1, 2, 5, 6]], 2, restart=1)
    with filled([first, replaced], n=n) as replay:
        assert pairs(sample(replay)) == future([0, 1, 2], [2, 5, 6])


def side_by_side(worker, length=3):
    """A worker with three envs, whose goals are apart from all others'."""
    episodes = [
        [range(base, base + 4), range(base + 10, base + 16)] for base in range(300 * worker, 300 * worker + 300, 100)
    ]
    fragments = [
        Batch(**Batch.concatenate(parts).fields, origins=[parts[0].origins[0]._replace(envs=range(3))])
        for parts in zip(*(stream(own, length, worker=worker) for own in episodes), strict=True)
    ]
    return fragments, future(*(episode for own in episodes for episode in own))


@pytest.mark.parametrize("saved_shards", [None, 2, 1, 3])
def test_shards_get_whole_episodes_and_keep_them_when_saved(saved_shards):
    (first, one), (second, other) = side_by_side(0), side_by_side(1)
    in_turns = [fragment for both in zip(first, second, strict=True) for fragment in both]
    with filled(in_turns, Ending, n=2, shards=2, capacity=300) as replay:
        assert replay.stored_rows == [24, 24]
        state = pickle.loads(pickle.dumps(replay.get_state()))
        samples = [sample(replay, shard, 1500) for shard in range(2)]
    if saved_shards:
        with filled([], Ending, shards=saved_shards, capacity=300) as replay:
            replay.set_state(state)
            samples = [sample(replay, shard, 3000 // saved_shards) for shard in range(saved_shards)]
    seen = set().union(*map(pairs, samples))
    assert seen <= one | other if saved_shards == 3 else seen == one | other  # A third shard cuts some episodes.
    for batch in samples:
        assert_array_equal(
            batch.reward[0] == 0, np.diff([batch.obs[key][0, :, 0] for key in batch.obs], axis=0)[0] == 1
        )


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(("workers", "shards"), [(1, 2), (2, 2), (2, 4), (3, 2), (2, 6)])
def test_envs_are_spread_evenly_over_the_shards(workers, shards, known):
    held = [[] for _ in range(shards)]
    for worker in range(workers):
        for shard, part in split_by_env(side_by_side(worker)[0][0], shards, workers if known else None):
            envs = [3 * worker + env for env in part.origins[0].envs]
            assert_array_equal(part.obs["achieved_goal"][0, :, 0] / 100, envs)
            held[shard] += envs
    assert sorted(env for envs in held for env in envs) == list(range(3 * workers))
    assert np.ptp([len(envs) for envs in held]) <= 1


def test_saved_rows_load_with_and_without_hindsight():
    with filled(stream([range(5)], 2)) as replay, ReplayBuffer(100) as plain:
        plain.set_state(replay.get_state())
        replay.set_state(plain.get_state())
        assert pairs(sample(plain)) == pairs(sample(replay)) == {(start, OLD_GOAL) for start in range(4)}


def test_an_endless_episode_takes_bounded_memory():
    with filled(list(stream([range(2000)], 10))[:-1], capacity=30) as replay:
        index = replay.members[0].ref._host.target._shards["policy"]._ring._episodes
        assert max(len(steps) for steps in index._episodes if steps is not None) <= 80
        assert all(1960 < start < goal for start, goal in pairs(sample(replay)))


def collecting(env, *, workers=None, n=3, num_shards=0, **settings):
    replay = ReplayBuffer(
        200, hindsight=Hindsight(env, share=1.0, **settings), num_shards=num_shards, executor="inline"
    )
    rollouts = ParallelRollouts(RolloutWorkers(env, Policy(env, ActorCritic), **(workers or {})), fragment_length=3)
    return replay, rollouts | NStepReturns(n, 0.5) | SyncGather() | StoreToReplay(replay)


def test_compute_reward_gets_each_steps_own_info():
    replay, plan = collecting(EnvFactory(Costly, info_fields=["cost"]), gamma=0.5)
    with replay:
        train(plan, stop_env_steps=12, progress=False)
        assert row(sample(replay), 0, 1)[0] == -(1 + 2 / 2 + 3 / 4)


class Compiled(JaxEnv):
    observation_space, action_space, max_episode_steps = Counter.observation_space, Counter.action_space, 4

    def reset(self, key):
        return jnp.zeros(1), {"achieved_goal": jnp.zeros(1), "desired_goal": jnp.full(1, OLD_GOAL)}

    def step(self, key, count, action):
        return count + 1, {"achieved_goal": count + 1, "desired_goal": jnp.full(1, OLD_GOAL)}, -1.0, False, {}

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return jnp.all(achieved == desired, axis=-1)


@pytest.mark.parametrize(
    ("env", "remote_envs"), [(Ending, RemoteEnvs()), pytest.param(Compiled, None, marks=pytest.mark.slow)]
)
def test_the_rows_of_remote_and_compiled_envs_get_the_same_returns(env, remote_envs):
    workers = {"envs_per_worker": 2, "remote_envs": remote_envs, "executor": "inline"}
    replay, plan = collecting(env, gamma=0.5, workers=workers, num_shards=2)
    with replay:
        train(plan, stop_env_steps=40, progress=False)
        for shard in (0, 0, 1):  # Row by row, and then all at once where the env can.
            batch = sample(replay, shard)
            assert pairs(batch) == future(range(5))
            assert row(batch, 0, 2) == (-1, 0, 2, False, False)
            assert row(batch, 0, 4) == (-1.75, 0.125, 3, False, False)


def test_a_cost_is_summed_over_the_same_steps_as_the_new_reward():
    replay, plan = collecting(EnvFactory(Ending, info_fields=["cost"]), gamma=0.5)
    with replay:
        train(plan, stop_env_steps=12, progress=False)
        batch = sample(replay)
    first = batch.obs["achieved_goal"][0, :, 0] == 0
    costs = set(zip(batch.obs["desired_goal"][0, first, 0], batch.cost[0, first], strict=True))
    assert costs == {(1, 1), (2, 1 + 2 / 2), (3, 1 + 2 / 2 + 3 / 4), (4, 1 + 2 / 2 + 3 / 4)}


@pytest.mark.parametrize(
    ("env", "settings", "reason"),
    [
        (Counter, {"gamma": 0.9}, "gamma=0.9, but NStepReturns has 0.5"),
        (Counter, {"gamma": 0.5, "workers": {"clip_rewards": True}}, "clip_rewards=False"),
        (Counter, {"gamma": 0.5, "num_shards": 2}, "1 envs cannot fill 2 shards"),
        (Costly, {"gamma": 0.5}, r"reads info\['cost'\].*add cost to info_fields"),
    ],
)
def test_a_plan_whose_new_rows_would_be_wrong_is_refused(env, settings, reason):
    with pytest.raises(WiringError, match=reason):
        train(collecting(env, **settings)[1], stop_env_steps=0, progress=False)


class NoReward(gym.Env):
    observation_space, action_space = Counter.observation_space, Counter.action_space


@pytest.mark.parametrize(
    ("plan", "config", "reason"),
    [
        (dqn, functools.partial(DQNConfig, env="CartPole-v1"), "needs a goal env, whose observations are a Dict"),
        (dqn, functools.partial(DQNConfig, env="flowrl/TwoCartPoles-v1"), "with one agent"),
        (dqn, functools.partial(DQNConfig, env=NoReward), "has no compute_reward"),
        (dqn, functools.partial(DQNConfig, env=Counter, observe_previous=True), "observe_previous"),
        (r2d2, functools.partial(R2D2Config, env=Counter), "holds sequences"),
    ],
)
def test_the_switch_is_refused_where_it_cannot_work(plan, config, reason):
    with pytest.raises((ConfigError, WiringError), match=reason):
        train(plan(config(hindsight=True)), stop_env_steps=0, progress=False)


def test_its_settings_need_the_switch():
    with pytest.raises(ConfigError, match="hindsight_strategy would have no effect"):
        DQNConfig(hindsight_strategy="final")


def test_rewards_that_a_wrapper_changes_and_a_normalized_fixed_goal_are_warned_of(caplog):
    def doubled():
        return gym.wrappers.TransformReward(Counter(), lambda reward: 2 * reward)

    replay = ReplayBuffer(100, hindsight=Hindsight(doubled))
    workers = RolloutWorkers(doubled, Policy(doubled, ActorCritic, normalize_obs=True))
    train(
        ParallelRollouts(workers, fragment_length=2) | SyncGather() | StoreToReplay(replay),
        stop_env_steps=0,
        progress=False,
    )
    assert "a step paid -2.0, but compute_reward gives -1.0" in caplog.text
    assert "its desired goal never varies" in caplog.text


@pytest.mark.slow
def test_apex_trains_and_resumes_with_saved_shards(tmp_path):
    sizes = {"envs_per_worker": 3, "fragment_length": 4, "warmup_rows": 16, "batch_size": 8, "hidden_sizes": (4,)}
    config = ApexConfig(
        env="flowrl/BitFlip-v1", env_kwargs={"bits": 3}, hindsight=True, num_workers=0, eval_every_updates=0, **sizes
    )
    for updates in (8, 16):
        options = {"run_dir": str(tmp_path), "resume": True, "checkpoint_replay": True, "progress": False}
        assert train(apex(config), stop_updates=updates, **options).report["updates"] >= updates
