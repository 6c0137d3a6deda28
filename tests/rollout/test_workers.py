import gymnasium as gym
import numpy as np
import optax
import pytest

import flowrl
from flowrl import ConfigError, ParallelRollouts, RolloutWorkers, StageError, SyncGather, Take
from flowrl.envs.remote.actors import RemoteEnvs
from tests.envs.fakes import KINDS, LEVEL, SEED, STEP, Counter
from tests.rollout.harness import check_layout, episodes_of, make_policy, make_workers, sample

EVERYWHERE = pytest.mark.parametrize(
    ("kind", "remote"),
    [*((kind, None) for kind in KINDS), ("plain", RemoteEnvs()), ("SameStep", RemoteEnvs(asynchronous=True))],
    ids=lambda value: value if isinstance(value, str) else "remote" if value else "local",
)


@EVERYWHERE
def test_episodes_carry_a_copy_of_the_chosen_keys_of_their_last_info(kind, remote):
    keys = ["seed", "nested", "array", "absent"]
    with make_workers(kind, info_keys=keys, remote_envs=remote) as workers:
        fragments = sample(workers, 4)
    check_layout(fragments)
    assert len(episodes_of(fragments)) >= 6
    for episode in episodes_of(fragments):
        assert set(episode.info) == set(keys) - {"absent"}
        assert episode.info["seed"] == fragments[-1].batch.obs[0, episode.env, SEED]
        assert episode.info["nested"] == {"step": 5}
        assert episode.info["array"][STEP] == 5


@EVERYWHERE
def test_env_params_hold_from_the_start_can_change_and_reach_replacements(kind, remote):
    workers = make_workers(kind, remote_envs=remote)
    workers.set_env_params(level=1)
    with workers:
        first = sample(workers)[0].batch
        assert (first.obs[:-1][first.valid, LEVEL] == 1).all()
        workers.set_env_params(level=2)
        workers.set_env_params(length=2)
        assert (sample(workers, 2)[1].batch.obs[-1, :, LEVEL] == 2).all()
        workers.replace(0, 0, "a test")
        fragments = sample(workers, 2)
        check_layout(fragments, episode_length=2)
        assert (fragments[-1].batch.obs[-1, :, LEVEL] == 2).all()
        workers.set_env_params(levle=3)
        with pytest.raises(StageError, match=r"no attribute 'levle'"):
            sample(workers)


def test_env_params_set_during_a_run_end_with_it():
    workers = make_workers()
    workers.set_env_params(level=1)
    with workers:
        workers.set_env_params(level=2, length=3)
    with workers:
        assert workers.env_params == {"level": 1}
    with pytest.raises(ConfigError, match="on the driver"):
        workers.handle().set_env_params(level=3)


def test_a_resumed_run_keeps_its_env_params_and_repeats_no_seeds_or_noise():
    workers, state, batches, states = make_workers(random=True), None, [], []
    for _ in range(3):
        with workers:
            workers.set_env_params(level=4) if state is None else workers.set_state(state)
            batches.append(sample(workers)[0].batch)
            states.append(state := workers.get_state())
    assert all((batch.obs[..., LEVEL] == 4).all() for batch in batches)
    assert len({seed for batch in batches for seed in batch.obs[0, :, SEED]}) == 9
    assert len({batch.action.tobytes() for batch in batches}) == 3
    with workers:
        workers.set_state(states[0])
        again = sample(workers)[0].batch
    np.testing.assert_array_equal(again.obs, batches[1].obs)  # A resume is as repeatable as a start.


def test_flags_left_set_on_the_step_that_resets_cost_no_row():
    class Sticky(gym.vector.VectorWrapper):
        before = False

        def step(self, actions):
            obs, reward, terminated, truncated, info = self.env.step(actions)
            stale, self.before = self.before, terminated.copy()
            return obs, np.where(stale, np.nan, reward), terminated | stale, truncated, info

    env = lambda num_envs: Sticky(KINDS["NextStep"](num_envs))  # noqa: E731
    with RolloutWorkers(env, make_policy(), envs_per_worker=2) as workers:
        fragments = sample(workers, 3)
    check_layout(fragments)
    assert len(episodes_of(fragments)) == 8


def test_cutting_off_an_endless_episode_spares_the_other_envs_episodes(caplog):
    lengths = [30, 1000, 1]  # The last is for the env that gives the spaces.
    with RolloutWorkers(lambda: Counter(lengths.pop()), make_policy(), envs_per_worker=2) as workers:
        episodes = workers.call(0, "evaluate", [2, 3], True, 48).result()
    assert sorted((episode.env, episode.length) for episode in episodes) == [(0, 48)] * 2 + [(1, 30)] * 3
    assert caplog.text.count("cut off after 48 steps") == 1


def test_each_finished_episode_is_on_one_result():
    policy = make_policy()
    workers = RolloutWorkers(Counter, policy, num_workers=2, envs_per_worker=2, executor="inline", info_keys="seed")
    learner = flowrl.Learner(policy, lambda model, batch, context: (0 * batch.reward, {}, {}), optax.sgd(0.1))
    plan = ParallelRollouts(workers, fragment_length=12) | SyncGather() | flowrl.ConcatBatches(rows=48)
    for result in list(plan | flowrl.TrainOneStep(learner) | flowrl.BroadcastWeights(learner, workers) | Take(2)):
        assert sorted((e.worker, e.env) for e in result.episodes) == sorted([(0, 0), (0, 1), (1, 0), (1, 1)] * 2)
        assert {(e.total_reward, e.length) for e in result.episodes} == {(5, 5)}
        assert len({e.info["seed"] for e in result.episodes}) == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_workers(on_env_error="ignore"), "'fail' or 'restart'"),
        (lambda: make_workers(remote_envs=True), r"None or RemoteEnvs\("),
        (lambda: make_workers(remote_envs=RemoteEnvs(asynchronous=True, min_batch=4)), "envs_per_worker=3"),
        (lambda: RemoteEnvs(min_batch=2), "needs asynchronous=True"),
        (lambda: RemoteEnvs(wait_s=-1), "wait_s"),
        (lambda: RemoteEnvs(timeout_s=0), "timeout_s"),
        (lambda: RemoteEnvs(placement={"cpus": 1}), "must be a Placement"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
