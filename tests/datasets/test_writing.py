"""Plain Minari reads what flowrl writes."""

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage
from numpy.testing import assert_array_equal

import flowrl
from flowrl import ConfigError
from flowrl.datasets.episodes import StoredEpisode
from flowrl.datasets.writer import DatasetWriter
from tests.datasets.logs import NUMBER, TWO, drawn, episode

ROWS = {
    "obs": np.arange(7.0)[:, None],
    "action": [0, 1, 0, 1, 0, 1, 0],
    "reward": [1, 2, 3, 4, 5, 6, 7],
    "terminated": [0, 1, 0, 0, 0, 0, 0],
    "truncated": [0, 0, 0, 0, 1, 0, 0],
    "action_space": TWO,
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def stored(name):
    return [
        (one.observations[:, 0].tolist(), one.rewards.tolist(), one.terminations[-1], one.truncations[-1])
        for one in minari.load_dataset(name)
    ]


def test_without_next_obs_an_unfinished_episodes_last_row_is_its_final_observation():
    dataset = flowrl.write_dataset("plant/logs-v0", **ROWS)
    assert stored("plant/logs-v0") == [([0, 1, 1], [1, 2], 1, 0), ([2, 3, 4], [3, 4], 0, 1), ([5, 6], [6], 0, 0)]
    assert (dataset.episodes, dataset.steps, dataset.spaces) == (3, 5, (NUMBER, TWO))
    assert list(minari.list_local_datasets()) == ["plant/logs-v0"]


def test_with_next_obs_no_row_is_lost_and_a_gap_ends_an_episode():
    flowrl.write_dataset("logs-v0", **ROWS, next_obs=np.array([1, 20, 30, 4, 50, 6, 70])[:, None])
    assert stored("logs-v0") == [
        ([0, 1, 20], [1, 2], 1, 0),
        ([2, 30], [3], 0, 0),
        ([3, 4, 50], [4, 5], 0, 1),
        ([5, 6, 70], [6, 7], 0, 0),
    ]


@pytest.mark.parametrize("dtypes", [(np.float32, np.float64), (np.float64, np.float32)])
def test_next_obs_in_another_precision_ends_no_episode(dtypes, caplog):
    seen = np.arange(8)[:, None] / 7
    rows = ROWS | {"obs": seen[:-1].astype(dtypes[0]), "next_obs": seen[1:].astype(dtypes[1])}
    assert flowrl.write_dataset("logs-v0", **rows).episodes == 3
    assert not caplog.messages


def test_rows_that_are_out_of_order_are_kept_with_a_warning(caplog):
    assert flowrl.write_dataset("logs-v0", **ROWS, next_obs=ROWS["obs"] + 2).episodes == 7
    assert "in 4 of 7 rows next_obs is not the next row's obs" in caplog.text


@pytest.mark.parametrize(("space", "shape"), [(TWO, (7, 1)), (spaces.Box(0, 1), (7,))])
def test_one_number_for_each_row_may_be_a_column_or_a_list(space, shape):
    flowrl.write_dataset("logs-v0", **ROWS | {"action": np.reshape(ROWS["action"], shape), "action_space": space})
    assert_array_equal(minari.load_dataset("logs-v0")[0].actions, np.reshape([0, 1], (2, *space.shape)))


@pytest.mark.parametrize(
    ("name", "message"),
    [("data/new-v0", r"write \./data/new-v0"), ("plant/data/new-v0", "called 'data'"), ("old-v0/new-v0", "inside")],
)
def test_no_id_hides_a_dataset_from_minari(name, message):
    flowrl.write_dataset("old-v0", **ROWS)
    with pytest.raises(ConfigError, match=message):
        flowrl.write_dataset(name, **ROWS)
    assert list(minari.list_local_datasets()) == ["old-v0"]


def test_nested_observations_and_masks_are_written_to_a_path(root):
    obs = {"x": ROWS["obs"], "pair": (np.zeros((7, 4, 4), np.uint8), ROWS["obs"])}
    masks = np.eye(2)[ROWS["action"]]
    dataset = flowrl.write_dataset(root / "my logs", **ROWS | {"obs": obs}, action_mask=masks)
    assert dataset.spaces.observation_space["pair"][0] == spaces.Box(0, 255, (4, 4), np.uint8)
    read = minari.MinariDataset(root / "my logs" / "data")
    assert_array_equal(read[1].infos["action_mask"], masks[2:5])
    assert read.spec.dataset_id == "my_logs-v0"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1, 2, 3, np.nan, 5, 6, 7]}, "episode 1: rewards holds nan at step 1.* begins at row 2"),
        ({"action": [0, 1, 0]}, r"action has the shape \(3,\), but its space needs the shape \(7,\)"),
        ({"terminated": [0]}, "terminated has the shape"),
        ({"truncated": [np.nan] * 7}, "truncated holds nan at row 0"),
        ({"action_space": spaces.Discrete(1)}, "episode 0: actions holds 1 at step 1"),
        ({"action_space": 2}, "must be a Gymnasium space"),
        ({"truncated": [1] * 7, "terminated": [0] * 7}, "no row has a successor"),
        ({"reward": []}, "reward is empty"),
        ({"reward": [[1, 2], [3]]}, "reward is ragged.* a list of episodes"),
        ({"action_mask": [[1, 1]] * 6 + [[1]]}, "action_mask is ragged"),
        ({"reward": np.ones((7, 2))}, r"reward has the shape \(7, 2\).* one episode or env after another"),
        ({"terminated": ["False"] * 7}, "terminated holds 'False' at row 0"),
        ({"obs": {"arm": {"joint/1": ROWS["obs"]}}}, "observations/arm has the key 'joint/1'"),
        ({"obs": {1: ROWS["obs"]}}, "observations has the key 1"),
    ],
)
def test_bad_arrays_leave_nothing_behind(root, change, message):
    with pytest.raises(ConfigError, match=message):
        flowrl.write_dataset("logs-v0", **ROWS | change)
    assert not list(root.iterdir())


def test_a_dataset_is_never_overwritten_even_by_a_writer_that_began_first():
    slow = DatasetWriter("logs-v0", flowrl.Spaces(NUMBER, TWO)).__enter__()
    slow.add(StoredEpisode(**episode([9])))
    flowrl.write_dataset("logs-v0", **ROWS)
    with pytest.raises(ConfigError, match="the episodes are in"):
        slow.__exit__(None)
    with pytest.raises(ConfigError, match="already exists"):
        flowrl.write_dataset("logs-v0", **ROWS)
    assert len(stored("logs-v0")) == 3


def test_an_interrupt_in_the_middle_of_an_episode_keeps_only_the_whole_ones(root, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def write():
        with DatasetWriter("logs-v0", flowrl.Spaces(NUMBER, TWO)) as writer:
            writer.add(StoredEpisode(**episode([1])))
            monkeypatch.setattr(MinariStorage, "update_metadata", interrupt)
            writer.add(StoredEpisode(**episode([2, 3])))

    with pytest.raises(KeyboardInterrupt):
        write()
    assert stored("logs-v0") == [([0, 1], [1], 1, 0)]
    with h5py.File(root / "logs-v0" / "data" / "main_data.hdf5") as file:
        assert list(file) == ["episode_0"]


def test_images_come_back_byte_for_byte():
    one = drawn(image := spaces.Box(0, 255, (40, 40, 3), np.uint8), TWO)
    with DatasetWriter("logs-v0", flowrl.Spaces(image, TWO)) as writer:
        writer.add(StoredEpisode(**one))
    assert_array_equal(minari.load_dataset("logs-v0")[0].observations, one["observations"], strict=True)
