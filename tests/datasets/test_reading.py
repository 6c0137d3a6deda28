"""The batches that a dataset gives."""

import functools
import itertools

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl.policies.encoding.actions import ActionDecoder
from flowrl.trees import map_leaves
from tests.datasets.logs import NUMBER, TWO, drawn, episode, sample, source, store


def by_observation(batch, *fields):
    """Each distinct transition: its observation, its successor and these fields."""
    columns = [batch.obs[0, :, 0], batch.obs[1, :, 0], *(batch[field][0] for field in fields)]
    return np.unique(np.stack(columns, axis=1), axis=0).tolist()


@pytest.mark.parametrize("data_format", ["hdf5", pytest.param("arrow", marks=pytest.mark.slow)])
def test_transitions_and_returns_stay_within_an_episode_and_only_termination_stops_the_bootstrap(tmp_path, data_format):
    if data_format == "arrow":
        pytest.importorskip("pyarrow")
    path = store(tmp_path, [episode([1, 2, 4]), episode([8, 16], "truncations", 10)], data_format=data_format)
    batch = sample(path, gamma=0.5)
    assert by_observation(batch, "reward", "terminated", "truncated", "discount", "return_to_go", "is_first") == [
        [0, 1, 1, 0, 0, 0.5, 3, 1],
        [1, 2, 2, 0, 0, 0.5, 4, 0],
        [2, 3, 4, 1, 0, 0, 4, 0],
        [10, 11, 8, 0, 0, 0.5, 16, 1],
        [11, 12, 16, 0, 1, 0.5, 16, 0],
    ]
    assert (batch.env_steps, batch.valid.all()) == (0, True)


@pytest.mark.parametrize(
    ("end", "discounts"),
    [("terminations", [0.125, 0, 0, 0]), ("truncations", [0.125, 0.125, 0.25, 0.5]), (None, [0.125, 0.125, 0.25, 0.5])],
)
def test_n_step_returns_treat_an_episode_with_neither_flag_as_cut_off(tmp_path, end, discounts):
    batch = sample(store(tmp_path, [episode([1, 2, 4, 8], end), episode([99], first=50)]), n_step=3, gamma=0.5)
    wanted = zip([0, 1, 2, 3], [3, 4, 4, 4], [3, 6, 8, 8], discounts, strict=True)
    assert by_observation(batch, "reward", "discount") == [*map(list, wanted), [50, 51, 99, 0]]


def test_a_sample_is_what_replay_gives_for_the_same_episode(tmp_path):
    one = episode([1, 2, 4, 8])
    fields = {"obs": "observations", "action": "actions", "reward": "rewards", "terminated": "terminations"}
    fragment = flowrl.Batch(**{name: one[key][:, None] for name, key in fields.items()}, is_first=np.eye(5, 1))
    with flowrl.ReplayBuffer(100) as replay:
        list((flowrl.NStepReturns(2, 0.5) | flowrl.StoreToReplay(replay))([fragment]))
        replayed = next(iter(flowrl.Replay(replay, batch_size=64, updates_per_sample=2) | flowrl.SyncGather()))
    read = sample(store(tmp_path, [one]), n_step=2, gamma=0.5, batch_size=64, updates_per_sample=2)
    names = replayed.fields.keys() - {"obs"}
    assert read.fields.keys() == {"obs", "return_to_go", *names}
    assert by_observation(read, *names) == by_observation(replayed, *names)
    assert (read.blocks, read.columns) == (replayed.blocks, replayed.columns)


def test_each_row_is_valid_in_one_sequence_after_a_burn_in_from_its_own_episode(tmp_path):
    path = store(tmp_path, [episode([9], first=50), episode([1, 2, 4, 8, 16], "truncations")])
    batch = sample(path, sequence_length=3, burn_in=2, n_step=2, gamma=0.5, batch_size=96)
    assert (batch.length, batch.columns) == (6, 32)
    seen = {}
    for column in range(batch.columns):
        valid, stepped, obs = batch.valid[:, column], batch.stepped[:, column], batch.obs[:, column, 0]
        successors = obs[np.flatnonzero(valid) + batch.steps[valid, column]]
        seen[tuple(obs[:-1][valid])] = [
            part.tolist() for part in (obs[:-1][stepped], batch.reward[valid, column], successors)
        ]
    assert seen == {
        (50,): [[50], [9], [51]],
        (0, 1, 2): [[0, 1, 2, 3], [2, 4, 8], [2, 3, 4]],
        (3, 4): [[1, 2, 3, 4], [16, 16], [5, 5]],
    }


def test_a_network_with_memory_starts_each_sequence_afresh_and_is_refused_transitions(tmp_path):
    path, network = store(tmp_path, [episode(range(9))]), functools.partial(flowrl.ActorCritic, memory="gru")
    batch = sample(path, network=network, sequence_length=4, burn_in=2)
    assert batch.state["hidden"].shape == (1, 64, 64)
    assert_array_equal(batch.is_first.argmax(axis=0), batch.stepped.argmax(axis=0))
    assert_array_equal(batch.is_first.sum(axis=0), 1)
    with pytest.raises(flowrl.ConfigError, match="set sequence_length"):
        sample(path, network=network)


@pytest.mark.parametrize(
    ("space", "stored", "as_drawn"),
    [
        (spaces.Box(300, 500), [[300], [400], [500], [450]], [-1, 0, 0.5, 1]),
        (spaces.Discrete(3, start=-1), [-1, 0, 1, 1], [0, 1, 2]),
    ],
)
def test_actions_are_scaled_as_a_policy_draws_them(tmp_path, space, stored, as_drawn):
    path = store(tmp_path, [episode([0] * 4, actions=np.array(stored, space.dtype))], action_space=space)
    assert np.unique(sample(path).action).tolist() == as_drawn


def test_nested_spaces_and_images_come_back_as_they_were(tmp_path):
    choices = spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, -1], [5, 0]])
    image = spaces.Box(0, 255, (36, 36, 3), np.uint8)
    seen = spaces.Dict(z=image, a=spaces.Tuple([spaces.Discrete(4, start=2), spaces.MultiBinary(3), choices]))
    acted = spaces.Dict(
        z=choices, a=spaces.Tuple([spaces.Box(2, 8, (2, 2)), spaces.MultiBinary(2), spaces.Box(0, 9, (), int)])
    )
    one = drawn(seen, acted, steps=1)
    batch = sample(store(tmp_path, [one], seen, acted), batch_size=1)
    map_leaves(lambda got, stored: assert_array_equal(got[:, 0], stored, strict=True), batch.obs, one["observations"])
    map_leaves(
        functools.partial(assert_allclose, rtol=1e-6), ActionDecoder(acted).decode(batch.action[0]), one["actions"]
    )


def test_masks_in_infos_go_with_both_observations(tmp_path):
    masks = np.array([[1, 0], [0, 1], [0, 0]], np.int8)
    batch = sample(store(tmp_path, [episode([0, 0], infos={"action_mask": masks})]))
    assert_array_equal(batch.action_mask, masks[batch.obs[..., 0].astype(int)].astype(bool), strict=True)


def test_the_normalizers_get_the_statistics_of_the_rows_that_were_acted_on(tmp_path):
    path = store(tmp_path, [episode([2, 5], observations=np.float32([[0], [10], [1000]]))])
    policy = flowrl.Policy(
        flowrl.Spaces(NUMBER, TWO), flowrl.ActorCritic, normalize_obs=True, normalize_rewards_gamma=0.5
    )
    for _ in range(2):  # A second run takes them anew.
        batch = sample(path, policy=policy, gamma=0.5)
        assert_allclose(np.hstack(policy.moments["obs"]), [2, 5, 25])
        assert_allclose(np.hstack(policy.moments["return"]), [2, 4, 4])  # Of the running returns 2 and 6.
    assert_allclose(np.unique(batch.return_to_go), [4.5 / 2, 5 / 2])


def test_a_policy_that_observes_its_previous_step_gets_that_from_the_logs(tmp_path):
    from flowrl.envs.previous import Previous

    policy = flowrl.Policy(flowrl.Spaces(Previous(NUMBER, TWO).observation_space, TWO), flowrl.ActorCritic)
    obs = sample(store(tmp_path, [episode([5, -7])]), policy=policy, clip_rewards=True).obs
    rows = np.concatenate([obs["obs"], obs["previous_action"], obs["previous_reward"]], axis=-1).reshape(-1, 4)
    assert np.unique(rows, axis=0).tolist() == [[0, 0, 0, 0], [1, 1, 0, 5], [2, 0, 1, -7]]


def test_every_episode_of_many_is_read_once(tmp_path):
    dataset = flowrl.Dataset(store(tmp_path, [episode([number]) for number in range(35)]))
    assert [one.rewards.item() for one in dataset.read(dataset.spaces)] == list(range(35))


def test_draws_are_uniform_over_rows_and_follow_the_seed(tmp_path):
    path = store(tmp_path, [episode([-3]), episode([3] * 9, first=10)])

    def draws(seed):
        samples = source(path, seed=seed, batch_size=2000, clip_rewards=True)
        return [batch.reward[0] for batch in itertools.islice(samples, 2)]

    first, second = draws(0)
    assert first.mean() == pytest.approx(0.8, abs=0.05)
    assert not np.array_equal(first, second)
    assert_array_equal(draws(0), [first, second])
    assert not np.array_equal(draws(1)[0], first)
