"""What fragments hold, for plain envs and for vector envs of every autoreset mode."""

import itertools

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl import NStepReturns, StageError, SyncGather, Take
from flowrl.replay.shard import ShardSpec
from tests.plans.toys import MODES, Counter, Linear, counters, rollouts, spoiled


@pytest.fixture(scope="module", params=[*itertools.product(MODES, [7]), ("plain", 1), ("SameStep", 2)], ids=str)
def counted(request):
    """Fragments from counters of lengths 3 and 5, the run's report, and the envs."""
    mode, length = request.param
    env, made = counters(mode)
    fragments = []
    plan = rollouts(env, fragment_length=length, envs_per_worker=2) | SyncGather() | Take(84 // length)
    return fragments, flowrl.train(plan | flowrl.Tap(fragments.append), progress=False).report, made


def test_every_step_is_one_valid_row_with_its_true_successor(counted):
    fragments, report, made = counted
    for column, env in enumerate(made[-2:]):
        parts = [(b.obs[:-1], b.obs[1:], b.reward, b.terminated, b.truncated, b.is_first[:-1]) for b in fragments]
        valid = np.concatenate([batch.valid[:, column] for batch in fragments])
        obs, successor, reward, terminated, truncated, is_first = (
            np.concatenate(field)[valid, column] for field in zip(*parts, strict=True)
        )
        count = np.arange(env.step_calls) % env.length
        assert_array_equal([obs[:, 0], successor[:, 0], reward], [count, count + 1, count + 1])
        last = count == env.length - 1
        assert_array_equal(
            [terminated, truncated, is_first], [last & (env.length == 3), last & env.truncate, count == 0]
        )
    assert report["env_steps"] == sum(env.step_calls for env in made) == sum(batch.env_steps for batch in fragments)


def test_a_final_observation_survives_a_reset_in_place_within_the_same_step():
    def env(num_envs):
        return gym.vector.SyncVectorEnv([lambda: Counter(3)] * num_envs, autoreset_mode="SameStep")

    [batch] = rollouts(env, fragment_length=4) | SyncGather() | Take(1)
    assert batch.obs[:, 0, 0].tolist() == [0, 1, 2, 3, 0]


def test_episodes_are_reported_whole(counted):
    _, report, made = counted
    short, long = (sum(env.step_calls // length for env in made if env.length == length) for length in (3, 5))
    assert (report["episodes"], report["episode_return_min"], report["episode_return_max"]) == (short + long, 6, 15)
    assert report["episode_length_mean"] == pytest.approx((3 * short + 5 * long) / (short + long))


@pytest.mark.parametrize("n", [1, 3])
def test_every_step_comes_out_of_replay_with_the_return_up_to_its_bootstrap_observation(counted, n):
    fragments, report, _ = counted
    shard = ShardSpec(capacity=1000, alpha=1, beta=1, seed=0)(0, 0)
    for batch in NStepReturns(n, gamma=0.5)(fragments):
        shard.add(batch)
    assert shard.rows() == report["env_steps"]
    sample = shard.sample(shard.rows())  # Equal priorities and stratified draws give each row once.
    assert len(np.unique(sample.replay_id)) == shard.rows()
    padded = any((~batch.valid[-1] & (batch.obs[-1] == batch.obs[-2]).all(axis=-1)).any() for batch in fragments)
    for (start, length), (end, same_length), reward, discount in zip(
        *sample.obs.astype(int), sample.reward[0], sample.discount[0], strict=True
    ):
        assert length == same_length
        assert end == min(start + n, length) or (padded and start < end < start + n)
        assert reward == sum(0.5**k * paid for k, paid in enumerate(range(start + 1, end + 1)))
        assert discount == (0 if end == length == 3 else 0.5 ** (end - start))


class Recorder(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        return self.np_random.random(1, np.float32), float(action[0]), False, False, {}


def test_the_env_gets_the_clipped_action_and_the_batch_keeps_the_drawn_one():
    class DrawsThree(flowrl.Exploration):
        def noise(self, outputs, key):
            return jnp.full_like(outputs.distribution.mean, 3)

    source = rollouts(Recorder, fragment_length=1, policy_options={"exploration": DrawsThree()})
    [batch] = source | SyncGather() | Take(1)
    assert (batch.reward.item(), batch.action.item()) == (1, 3)
    assert batch.log_prob.item() == pytest.approx(-5.419, abs=1e-3)


def test_every_seed_worker_and_env_has_its_own_stream_and_noise_that_never_repeats():
    batches = [
        batch
        for seed in (0, 1)
        for batch in rollouts(Recorder, fragment_length=300, num_workers=2, envs_per_worker=4, seed=seed)
        | SyncGather()
        | Take(2)
    ]
    for field in ("obs", "action"):
        streams = np.concatenate([batch[field][..., 0] for batch in batches], axis=1)
        pairs = np.stack([streams[:-1], streams[1:]], axis=-1).reshape(-1, 2)
        assert streams.shape[1] == 16
        assert len(np.unique(pairs, axis=0)) == len(pairs)  # So no stream is another one, shifted.
    assert_allclose([streams.mean(), streams.std()], [0, 1], atol=0.05)


@pytest.mark.parametrize(("mode", "field"), [("plain", "reward"), ("SameStep", "obs")])
def test_a_nan_from_an_env_is_traced_to_its_worker_env_field_and_step(mode, field):
    # The first env is made only to read its spaces, so the one of length 20 is env 1 of worker 1.
    env, _ = counters(mode, (30, 30, 30, 30, 20), spoiled(field))
    with pytest.raises(StageError, match=f"env 1 returned nan in '{field}' at step 7 of worker 1") as raised:
        list(rollouts(env, fragment_length=5, num_workers=2, envs_per_worker=2) | SyncGather() | Take(4))
    assert isinstance(raised.value.error, flowrl.NonFiniteError)


@pytest.mark.parametrize("mode", ["plain", "SameStep"])
def test_the_reward_normalizer_follows_the_discounted_return_of_each_episode(mode):
    env, made = counters(mode)
    source = rollouts(env, fragment_length=7, envs_per_worker=2, policy_options={"normalize_rewards_gamma": 0.5})
    report = flowrl.train(source | SyncGather() | Take(6), progress=False).report
    discounted = [1, 2.5, 4.25, 6.125, 8.0625]
    returns = [discounted[step % env.length] for env in made for step in range(env.step_calls)]
    assert source.policy.moments["return"].samples == len(returns)
    assert source.policy.scales()["reward_scale"] == pytest.approx(1 / np.std(returns))
    assert report["episode_return_max"] == 15


class Constant(Counter):
    """Always shows its length less 1000, in both entries. It is paid its action."""

    def reset(self, **options):
        super().reset(**options)
        return np.full(2, self.length - 1000, np.float32), {}

    def step(self, action):
        return np.full(2, self.length - 1000, np.float32), float(action), *super().step(action)[2:]


def test_the_observation_normalizer_counts_every_step_once_and_evaluation_uses_it_unchanged():
    class AboveZero(Linear):
        def __call__(self, inputs):
            return flowrl.Outputs(flowrl.Categorical(inputs.obs * jnp.array([-1, 1]) + 0 * self.critic[...]))

    env, _ = counters(lengths=[1000] * 11 + [1010] * 10, kind=Constant)
    source = rollouts(
        env,
        fragment_length=10,
        num_workers=2,
        envs_per_worker=10,
        network=AboveZero,
        policy_options={"normalize_obs": True},
    )
    policy = source.policy
    learner = flowrl.Learner(policy, lambda model, batch, context: (batch.reward, {}, {}), optax.sgd(0))
    # A raw 4 is above zero, but below the mean of 5.
    judges = flowrl.RolloutWorkers(lambda: Constant(1004), policy, name="judges")
    *_, last = (
        source
        | SyncGather()
        | flowrl.ConcatBatches(rows=200)
        | flowrl.TrainOneStep(learner)
        | flowrl.BroadcastWeights(learner, source.actors)
        | flowrl.Evaluate(learner, judges, every_updates=25, episodes=1)
        | Take(50)
    )
    moments = policy.moments["obs"]
    assert moments.samples == 10_000
    assert_allclose([moments.mean, moments.variance], [[5, 5], [25, 25]])
    assert (last.evaluation.length_mean, last.evaluation.return_mean) == (1004, 0)


class Paid(Counter):
    """Pays `returns[k]` at the end of its episode k."""

    returns = ()

    def reward(self):
        return self.returns[self.step_calls // self.length - 1] if self.obs[0] == self.length else 0


def test_the_reported_window_forgets_older_episodes_in_its_minimum_mean_and_maximum():
    env = type("Falling", (Paid,), {"returns": [100] * 100 + [1] * 100})
    report = flowrl.train(rollouts(lambda: env(1), fragment_length=80) | SyncGather() | Take(5), progress=False).report
    assert [report[f"episode_return_{name}"] for name in ("min", "mean", "max")] == [1, 1, 1]
    assert report["episodes"] == 200


def test_the_reported_mean_is_over_episodes_rather_than_workers():
    def kind(length, truncate):
        return type("Fixed", (Paid,), {"returns": [0] * 9 if length == 1 else [10]})(length)

    env, _ = counters(lengths=(1, 18), kind=kind)
    plan = rollouts(env, fragment_length=18, num_workers=2) | SyncGather() | Take(2)
    report = flowrl.train(plan, progress=False).report
    assert (report["episodes"], report["episode_return_mean"]) == (10, 1)
