"""What every sampler must do. In all these envs, an episode's five steps pay 1, 2, 3, 4 and 5."""

import itertools

import gymnasium as gym
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl import ParallelRollouts, Policy, PolicyStore, RemoteEnvs, RolloutWorkers, SyncGather, Take
from flowrl.testing import FakeWorkers
from flowrl.testing.batches import check_batch
from tests.envs.compiled.toys import Counter as JaxCounter
from tests.envs.multi_agent_fakes import SPACES, Staggered
from tests.plans.toys import Linear, same
from tests.rollout.corridor_sampler import Corridor, CorridorWorkers
from tests.rollout.harness import Greedy, episodes_of, sample


class Walk(Corridor):
    length = 5

    def reset(self, *, seed=None, options=None):
        self.obs = np.float32([0, self.length])
        return self.obs, {}

    def step(self, action):
        self.obs[0] += 1
        return self.obs, float(self.obs[0]), bool(self.obs[0] == self.obs[1]), False, {}


class CompiledWalk(JaxCounter):
    observation_space = Corridor.observation_space


class Alone(Staggered):
    length = 5

    def __init__(self):
        super().__init__(((0, 5),))

    def reset(self, seed=None, options=None):
        self.lives = ((0, self.length),)
        return super().reset(seed)


def resetting_at_once(num_envs):
    return gym.vector.SyncVectorEnv([Walk] * num_envs, autoreset_mode="SameStep")


SAMPLERS = {
    "vector": (RolloutWorkers, Walk, None),
    "vector that resets at once": (RolloutWorkers, resetting_at_once, None),
    "remote": (RolloutWorkers, Walk, RemoteEnvs()),
    "remote, asynchronous": (RolloutWorkers, Walk, RemoteEnvs(asynchronous=True)),
    "many agents": (RolloutWorkers, Alone, None),
    "many agents, remote": (RolloutWorkers, Alone, RemoteEnvs(asynchronous=True)),
    "compiled": (RolloutWorkers, CompiledWalk, None),
    "compiled, and stepped from Python": (RolloutWorkers, CompiledWalk, RemoteEnvs()),
    "a user's": (CorridorWorkers, Corridor, None),
}
real_samplers = pytest.mark.parametrize("name", SAMPLERS)
all_samplers = pytest.mark.parametrize("name", [*SAMPLERS, "fake"])


def make_workers(name, **options):
    if name == "fake":
        return FakeWorkers(num_workers=1, envs_per_worker=1)
    workers, env, remote = SAMPLERS[name]
    policy = Policy(SPACES, Linear, exploration=Greedy(), normalize_obs=True, normalize_rewards_gamma=0.5)
    acting = PolicyStore(policy) if env is Alone else policy
    return workers(env, acting, envs_per_worker=2, executor="inline", remote_envs=remote, **options)


def columns_of(fragments):
    """Each column's parts, in order, as (first row, batch, place in the batch)."""
    columns = {}
    for batch in (batch for one in fragments for batch in one.batches):
        for place, (origin, env) in enumerate((one, env) for one in batch.origins for env in one.envs):
            columns.setdefault(env, []).append((origin.first_row, batch, place))
    return columns.values()


@all_samplers
def test_fragments_continue_each_other_and_hold_whole_episodes(name):
    with make_workers(name) as workers:
        fragments = sample(workers, 8, length=4)
    assert len(columns_of(fragments)) == workers.columns
    for parts in columns_of(fragments):
        assert [first_row for first_row, _, _ in parts] == list(range(0, 4 * len(parts), 4))
        for (_, before, one), (_, after, other) in itertools.pairwise(parts):
            assert_array_equal(after.obs[0, other], before.obs[-1, one])
        rewards = np.concatenate([batch.reward[batch.valid[:, place], place] for _, batch, place in parts])
        assert rewards.tolist() == [1 + step % 5 for step in range(len(rewards))] != []
    for batch in (batch for one in fragments for batch in one.batches):
        check_batch(batch)
        assert (batch.reward.shape, batch.reward.dtype) == ((4, workers.columns), np.float32)
        assert_array_equal(batch.terminated | batch.truncated, batch.reward == 5)
    assert {episode[:2] for episode in episodes_of(fragments)} == {(15, 5)}
    unfinished = sum(one.env_steps for one in fragments) - 5 * len(episodes_of(fragments))
    assert 0 <= unfinished < 5 * workers.envs_per_worker


@real_samplers
def test_rewards_are_clipped_for_batches_and_normalizers_but_not_for_episodes(name):
    workers, batches = make_workers(name, clip_rewards=True), []
    plan = ParallelRollouts(workers, fragment_length=4) | SyncGather() | flowrl.Tap(batches.append) | Take(6)
    assert flowrl.train(plan, progress=False).report["episode_return_mean"] == 15
    assert all(np.array_equal(batch.reward, batch.valid) for batch in batches)
    with workers:
        fragments = sample(workers, 6, length=4)
    for one in fragments:
        for batch, message in zip(one.batches, one.messages, strict=True):
            moments, steps = message[1] if isinstance(message, tuple) else message, batch.obs[:-1][batch.valid, 0]
            assert moments["obs"].samples == moments["return"].samples == batch.valid_rows
            assert_allclose(
                [moments["obs"].mean[0], moments["return"].mean], [steps.mean(), np.mean(2 - 0.5**steps)], 1e-6
            )


@real_samplers
def test_evaluation_fills_each_envs_quota_follows_env_params_and_cuts_off_at_its_limit(name):
    def evaluate(quotas, limit):
        return sorted((one.env, *one[:2]) for one in workers.call(0, "evaluate", quotas, True, limit).result())

    with make_workers(name) as workers:
        assert evaluate([2, 1], 100) == [(0, 15, 5), (0, 15, 5), (1, 15, 5)]
        workers.set_env_params(length=20)
        assert evaluate([2, 0], 17) == [(0, 153, 17)] * 2


def test_ppos_chain_trains_saves_and_resumes_on_a_sampler_from_one_new_file(tmp_path):
    def ppo():
        policy = Policy(Corridor, Linear, normalize_obs=True)
        workers = CorridorWorkers(Corridor, policy, envs_per_worker=2)
        learner = flowrl.Learner(policy, flowrl.PPOLoss(), optax.sgd(0.01), prepare=flowrl.GAE())
        return (
            ParallelRollouts(workers, fragment_length=6)
            | SyncGather()
            | flowrl.ConcatBatches(rows=24)
            | flowrl.TrainOneStep(learner)
            | flowrl.BroadcastWeights(learner, workers)
        )

    with flowrl.start(ppo(), run_dir=tmp_path) as run:
        assert [next(run).weights_lag for _ in range(2)] == [0, 0]
        saved = run.resources["learner"].weights()
        run.save()
    with flowrl.start(ppo(), run_dir=tmp_path, resume=True) as run:
        assert same(dict(run.resources["learner"].weights().params), dict(saved.params))
        result = next(run)
        assert (result.updates, result.weights_lag, run.resources["workers"].env_steps) == (3, 0, 60)
        assert [episode[:2] for episode in result.episodes] == [(15, 5)] * 4
