import itertools

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from flowrl import ActorCritic, Outputs, Policy, RolloutWorkers, StageError
from flowrl.policies.distributions import Deterministic
from flowrl.trees import map_leaves, named_leaves
from tests.envs.fakes import Nested
from tests.rollout.harness import EVERYWHERE, PLACES, Greedy, env_indices, episodes_of, greedy_workers, sample


class Scripted(nnx.Module):
    """At step n: the lamps (1, 0), the digits (6, -2), the turn n % 3 - 1, and a push of 450."""

    def __init__(self, observation_space, action_space, rngs):
        self.unused = nnx.Param(jnp.zeros(()))

    def __call__(self, inputs):
        turn = inputs.obs["step"].argmax(axis=-1) % 3
        return Outputs(Deterministic(jnp.array([1, 0, 1, 0, 0, 0.5]) + turn[:, None] * (jnp.arange(6) == 4)))


def own_part(obs):
    return {key: part for key, part in obs.items() if not key.startswith("previous")}


def check_observations(batches, indices):
    for batch in batches:
        steps = batch.obs["step"] + 1
        np.testing.assert_array_equal(steps[1:][batch.valid], steps[:-1][batch.valid] + 1)
        np.testing.assert_array_equal(batch.is_first, steps == 0)
        np.testing.assert_array_equal(batch.terminated, batch.valid & (steps[1:] == 3 + indices))
        for at, step in np.ndenumerate(steps):
            wanted = Nested.observation(step, turn=(step - 1) % 3 - 1 if step else 0)
            np.testing.assert_equal(map_leaves(lambda leaf, at=at: leaf[at], own_part(batch.obs)), wanted)
    for before, after in itertools.pairwise(batches):
        map_leaves(lambda first, second: np.testing.assert_array_equal(first[-1], second[0]), before.obs, after.obs)


def check_previous(batches):
    for batch in batches:
        for at, step in np.ndenumerate(batch.obs["step"] + 1):
            # The lamps, the push, its two digits and the turn: the order of the keys.
            action = [0, 1, 1, 0, 0.5, 0, 1, 1, 0, 0, *(np.arange(3) == (step - 1) % 3)] if step else [0] * 13
            assert batch.obs["previous_action"][at].tolist() == action
            assert batch.obs["previous_reward"][at].tolist() == [10 * step]


@pytest.mark.parametrize("previous", [False, True])
@pytest.mark.parametrize(("kind", "place"), EVERYWHERE)
def test_nested_observations_and_actions_arrive_whole_whatever_the_order_of_their_keys(kind, place, previous):
    with greedy_workers(Nested, Scripted, kind, place, previous=previous, kwargs={"backwards": previous}) as workers:
        batches = [fragment.batch for fragment in sample(workers, 6, length=3)]
    assert sum(batch.terminated.sum() for batch in batches) >= 4
    check_observations(batches, env_indices(kind, place))
    if previous:
        check_previous(batches)
    leaves = dict(named_leaves(own_part(batches[0].obs)))
    assert [(path, leaf.dtype.name) for path, leaf in leaves.items()] == [
        ("grid", "uint8"),
        ("inner/digits", "int64"),
        ("pair/0", "float64"),
        ("pair/1", "int8"),
        ("step", "int64"),
        ("turn", "int64"),
    ]
    assert all(leaf.flags.c_contiguous for leaf in leaves.values())


@pytest.mark.parametrize(("kind", "place"), [("plain", "local"), ("SameStep", "local"), ("plain", "async")])
def test_a_restarted_env_has_no_previous_action_or_reward(kind, place, tmp_path):
    options = {"previous": True, "kwargs": {"crash_once": tmp_path / "crashed"}, "on_env_error": "restart"}
    with greedy_workers(Nested, Scripted, kind, place, **options) as workers:
        fragments = sample(workers, 2)
    assert fragments[0].counts == {"env_restarts": 1}
    check_observations([fragment.batch for fragment in fragments], env_indices(kind, place))
    check_previous([fragment.batch for fragment in fragments])


def test_sampled_actions_cover_a_space_that_starts_below_zero_and_stay_in_it():
    policy = Policy(Nested, lambda *made_with: ActorCritic(*made_with, hidden_sizes=()))
    with RolloutWorkers(Nested, policy, envs_per_worker=4) as workers:  # The env asserts that each is in its space.
        batch = sample(workers, length=24)[0].batch
    assert set(batch.obs["turn"][1:][batch.valid].tolist()) == {-1, 0, 1}
    np.testing.assert_array_equal(batch.obs["turn"][1:][batch.valid], batch.action[batch.valid][:, 4] - 1)


def test_each_box_has_moments_of_its_own():
    with greedy_workers(Nested, Scripted, normalize_obs=True) as workers:
        (moments,) = sample(workers, length=3)[0].messages
    assert moments.keys() == {"obs/grid", "obs/pair/0"}
    assert moments["obs/pair/0"].samples == 6
    np.testing.assert_allclose(moments["obs/pair/0"].mean, [1, -1])
    np.testing.assert_allclose(moments["obs/grid"].variance, np.full((2, 3), 8 / 3))


@pytest.mark.parametrize("place", ["local", "lockstep"])
def test_a_nan_is_reported_with_its_leaf(place):
    with (
        greedy_workers(Nested, Scripted, place=place, kwargs={"nan_at": 2}) as workers,
        pytest.raises(StageError, match="env 0 returned nan in 'obs/pair/0' at step 2 of worker 0"),
    ):
        sample(workers)


def test_a_key_that_goes_missing_is_named():
    class Forgetful(Nested):
        def step(self, action):
            obs, *rest = super().step(action)
            return {**obs, "inner": {}}, *rest

    with greedy_workers(Forgetful, Scripted) as workers, pytest.raises(StageError, match="inner lacks the key"):
        sample(workers)


def test_clipped_rewards_are_in_the_batch_and_true_scores_in_the_episodes():
    with greedy_workers(Nested, Scripted, clip_rewards=True) as workers:
        (fragment,) = sample(workers, length=4)
    np.testing.assert_array_equal(fragment.batch.reward, fragment.batch.valid)
    assert fragment.batch.reward.dtype == np.float32
    assert [episode.total_reward for episode in episodes_of([fragment])] == [60, 100]


@pytest.mark.parametrize("place", ["local", "lockstep"])
def test_an_env_that_asks_is_told_its_worker_and_index_also_after_a_restart(place):
    made = []

    class Asking(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(20), gym.spaces.Discrete(2)

        def __init__(self, worker_index, env_index):
            self.number = 10 * worker_index + env_index
            made.append(self.number)

        def reset(self, *, seed=None, options=None):
            return self.number, {}

        def step(self, action):
            assert made.count(self.number) > 1 or self.number != 11, "the simulator crashed"
            return self.number, 0.0, False, False, {}

    policy = Policy(Asking, lambda *made_with: ActorCritic(*made_with, hidden_sizes=()), exploration=Greedy())
    options = {"executor": "inline", "remote_envs": PLACES[place], "on_env_error": "restart"}
    with RolloutWorkers(Asking, policy, num_workers=2, envs_per_worker=2, **options) as workers:
        (fragment,) = sample(workers, length=3, worker=1)
    assert fragment.batch.obs.tolist() == [[10, 11]] * 4
    assert fragment.counts == {"env_restarts": 1}
