"""A dataset that cannot be trained on is refused before the run starts, and opening one runs nothing."""

import json
import pathlib
import sys

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces

import flowrl
from flowrl import ConfigError
from tests.datasets.logs import NUMBER, TWO, edit_metadata, episode, sample, store


def changed(field, step, value, dtype=float):
    one = episode([1, 2, 3])
    one[field] = one[field].astype(dtype)
    one[field][step] = value
    return one


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (changed("observations", 3, np.nan), "observations holds nan at step 3"),
        (changed("observations", 0, 1e300), "observations holds 1e\\+300 at step 0"),
        (changed("rewards", 1, -np.inf), "rewards holds -inf at step 1"),
        (changed("actions", 2, np.nan), "actions holds nan at step 2"),
        (changed("actions", 2, 2, int), r"actions holds 2 at step 2; that is outside Discrete\(2\)"),
        (changed("actions", 1, 0.5), "actions holds 0.5 at step 1; its space holds int64"),
        (changed("truncations", 1, True, bool), "truncations is set at step 1"),
        (episode([1, 2], observations=np.zeros((2, 1))), r"observations has the shape \(2, 1\).* needs 3"),
        (episode([1, 2], actions=np.zeros(1, int)), r"actions has the shape \(1,\)"),
        (episode([1, 2], terminations=np.zeros(1, bool)), "terminations has the shape"),
        (episode([1, 2], infos={"action_mask": np.ones((3, 2))}), "infos/action_mask is missing in episode 0"),
        (episode([1, 2], infos={"action_mask": np.ones((3, 5))}), "infos/action_mask has the shape"),
        (episode([1, 2], infos={"action_mask": np.array([[1, 0]] * 3)}), "actions has an action at step 1 that"),
    ],
)
def test_a_bad_value_is_named_by_episode_and_field(tmp_path, bad, message):
    with pytest.raises(ConfigError, match=f"episode 1: {message}"):
        sample(store(tmp_path, [episode([1]), bad]))


def test_an_action_beyond_its_box_is_refused_but_rounding_is_not(tmp_path):
    box = spaces.Box(300, 500)
    assert sample(store(tmp_path / "a", [episode([0], actions=np.array([[500.001]]))], NUMBER, box)).action.max() == 1
    with pytest.raises(ConfigError, match=r"episode 0: actions holds 0\.5 at step 0; that is outside Box"):
        sample(store(tmp_path / "b", [episode([0], actions=np.array([[0.5]]))], NUMBER, box))


def without(key):
    def damage(path):
        with h5py.File(pathlib.Path(path, "data", "main_data.hdf5"), "a") as file:
            del file[key]

    return damage


def cut(name):
    def damage(path):
        content = (file := pathlib.Path(path, "data", name)).read_bytes()
        file.write_bytes(content[: len(content) // 2])

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("episode_1"), "cut short: cannot read episode 1"),
        (without("episode_1/rewards"), "cannot read episode 1 .*rewards"),
        (cut("main_data.hdf5"), "cut short: cannot read episode 0"),
        (cut("metadata.json"), "cannot read metadata.json"),
        (
            lambda path: edit_metadata(path, total_steps=9),
            "cut short: .* rewards has 3 steps, but metadata.json counts 9",
        ),
        (lambda path: edit_metadata(path, total_steps=2), "episode 1: rewards goes past the 2 steps"),
        (lambda path: edit_metadata(path, total_steps=10**15), "steps of dataset .* need at least"),
        (lambda path: edit_metadata(path, total_episodes="many"), "'many' for total_episodes"),
        (lambda path: edit_metadata(path, data_format="pickle"), "cannot read the storage .*pickle"),
        (lambda path: pathlib.Path(path, "data", "metadata.json").unlink(), "is not a Minari dataset"),
    ],
)
def test_a_damaged_dataset_says_what_cannot_be_read(tmp_path, damage, message):
    damage(path := store(tmp_path, [episode([1]), episode([1, 2])]))
    with pytest.raises(ConfigError, match=message):
        sample(path)


def test_an_empty_a_missing_and_an_unsupported_dataset_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr("minari.storage.hosting.download_dataset", lambda *_, **__: pytest.fail("it downloads"))
    store(tmp_path / "logs" / "empty-v0", [])
    store(tmp_path / "text-v0", [episode([0], observations=["a", "b"])], spaces.Text(3))
    for name, message in {
        "logs/empty-v0": "is empty",
        "logs/empty-v1": "no dataset logs/empty-v1 in .* did you mean 'logs/empty-v0'.*minari download",
        "text-v0": "observations must be a Box",
        "hf://a/b-v0": "is a URL",
        tmp_path / "absent": "there is no dataset at",
    }.items():
        with pytest.raises(ConfigError, match=message):
            flowrl.Dataset(name)


def test_the_env_that_a_dataset_names_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_the_dataset.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as Env")
    monkeypatch.syspath_prepend(tmp_path)
    spec = json.loads(gym.spec("CartPole-v1").to_json()) | {"entry_point": "named_by_the_dataset:Env"}
    path = store(tmp_path / "logs", [episode([1])])
    edit_metadata(path, env_spec=json.dumps(spec), eval_env_spec=json.dumps(spec))
    assert sample(path).rows == 256
    edit_metadata(path, action_space=None)  # Minari alone would now make the env to find its spaces.
    with pytest.raises(ConfigError, match="has no action_space, and flowrl does not run"):
        sample(path)
    assert "named_by_the_dataset" not in sys.modules


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ((spaces.Box(0, 1, (3,)), TWO), r"observations are Box\(-inf, inf, \(1,\)"),
        ((spaces.Dict(a=NUMBER), TWO), "observations are Box"),
        ((NUMBER, spaces.Discrete(2, start=1)), r"actions are Discrete\(2\), not Discrete\(2, start=1\)"),
        ((NUMBER, spaces.Box(0, 1)), "actions are Discrete"),
    ],
)
def test_spaces_that_do_not_fit_are_refused_by_field(tmp_path, wanted, message):
    policy = flowrl.Policy(flowrl.Spaces(*wanted), flowrl.ActorCritic)
    with pytest.raises(ConfigError, match=f"episode 0 and all others, {message}"):
        flowrl.ReadDataset(store(tmp_path, [episode([1])]), policy, batch_size=1)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ConfigError, match=r"flowrl\[offline\]"):
        flowrl.Dataset("a-v0")
