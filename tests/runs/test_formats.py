"""What an earlier flowrl stored still opens, whole. The files are from `make_saved.py`."""

import json
import pathlib
import shutil

import jax
import numpy as np
import optax
import pytest

import flowrl
import flowrl_plans
from flowrl.cli.arguments import read_settings
from flowrl.cli.main import main
from flowrl.runs.config.base import field_types
from flowrl.runs.config.options import RunOptions
from flowrl.runs.saving.checkpoints import find_checkpoint
from flowrl.trees import named_leaves
from tests.runs import make_saved, toys
from tests.tiers import quick_only

V1 = pathlib.Path(__file__).parent / "saved" / "v1"
ACTIONS, NETWORKS, SETTINGS = (json.loads((V1 / f"{n}.json").read_text()) for n in ("actions", "networks", "settings"))
MOVE_ON = ("monitor/elapsed_s", "workers/state/resumes")


def stored_plan(run_dir):
    if run_dir.name == "operators":
        return make_saved.operators_plan()
    stored = json.loads((run_dir / "config.json").read_text())
    config = make_saved.config_class(stored["plan"])
    settings = {name: value for name, value in stored.items() if name in field_types(config)}
    return getattr(flowrl_plans, stored["plan"])(config(**settings))


def stored_values(run_dir):
    """Every value in a checkpoint by its path, read without decoding it into flowrl's classes."""
    checkpoint = find_checkpoint(run_dir)
    arrays = checkpoint.arrays()

    def filled(data):
        if isinstance(data, dict):
            return arrays[data["value"]] if data.get("$") == "array" else {key: filled(data[key]) for key in data}
        return [filled(part) for part in data] if isinstance(data, list) else data

    return dict(named_leaves(filled(checkpoint.manifest["state"])))


@pytest.mark.parametrize("name", [*make_saved.RUNS, "operators"])
def test_all_of_a_checkpoint_is_taken_up_and_saved_again(name, tmp_path, caplog):
    run_dir = shutil.copytree(V1 / name, tmp_path / name)
    with flowrl.start(stored_plan(run_dir), run_dir=run_dir, resume=True, checkpoint_replay=True) as run:
        assert run.save().name == "000002"
    assert not caplog.messages
    before, after = stored_values(V1 / name), stored_values(run_dir)
    for path, value in before.items():
        if path.endswith("/priority"):  # They pass through a power and its inverse.
            np.testing.assert_allclose(after[path], value, err_msg=path)
        elif path.endswith("/max_priority"):  # Each shard takes the highest of them all.
            assert after[path] >= value
        elif not path.endswith(MOVE_ON):
            np.testing.assert_array_equal(after[path], value, err_msg=path, strict=True)


@pytest.mark.parametrize("name", [*make_saved.RUNS, "operators"])
def test_a_checkpoint_names_only_public_classes_and_no_module(name):
    manifest = find_checkpoint(V1 / name).manifest
    kinds = {entry["kind"] for group in ("resources", "stages") for entry in manifest["state"][group].values()}
    assert kinds <= set(flowrl.__all__)
    assert "flowrl." not in json.dumps(manifest)


@pytest.mark.parametrize("name", quick_only(make_saved.RUNS, "prioritized"))
def test_a_run_trains_on_from_its_stored_config_without_a_new_warm_up(name, tmp_path, caplog):
    run_dir = shutil.copytree(V1 / name, tmp_path / name)
    before = find_checkpoint(run_dir).summary
    assert main(["train", "--resume", "--run-dir", str(run_dir), "--stop-updates", str(before["updates"] + 2)]) == 0
    after = find_checkpoint(run_dir).summary
    assert not caplog.messages
    assert after["updates"] == before["updates"] + 2
    assert after["env_steps"] - before["env_steps"] < 32 + 2 * 8  # A warm-up, and the rows that earn two updates.
    assert (run_dir / "metrics.jsonl").read_text().startswith((V1 / name / "metrics.jsonl").read_text())


def test_adams_arrays_are_stored_in_the_order_that_optax_still_has():
    saved = find_checkpoint(V1 / "prioritized").load()["resources"]["learner"]["state"]
    fresh = flowrl_plans.DQNConfig().make_optimizer().init(saved["params"])
    restored = jax.tree.unflatten(jax.tree.structure(fresh), saved["optimizers"]["main"])
    mean, square = (optax.tree.get(restored, name) for name in ("mu", "nu"))
    assert np.min(mean) < 0 <= np.min(square)


@pytest.mark.parametrize("readable", [True, False], ids=["stored program", "compiled anew"])
@pytest.mark.parametrize("file", ACTIONS)
def test_a_policy_acts_as_it_did(file, readable, monkeypatch, caplog):
    if not readable:
        monkeypatch.setattr(jax.export, "deserialize", toys.too_old)
    np.testing.assert_allclose(make_saved.play(flowrl.load_policy(V1 / file)), ACTIONS[file], rtol=1e-4, atol=1e-6)
    assert readable or "compiled anew from its weights" in caplog.text


def test_an_exported_policy_acts_as_its_weights_say():
    learner = find_checkpoint(V1 / "prioritized").load()["resources"]["learner"]["state"]
    params, scales = learner["params"], learner["scales"]
    obs = np.random.default_rng(0).normal(scale=0.2, size=(50, 4))
    inputs = np.clip((obs - scales["obs_mean"]) * scales["obs_scale"], -10, 10)
    hidden = np.maximum(inputs @ params["mlp/layers/0/kernel"] + params["mlp/layers/0/bias"], 0)
    advantages = (hidden @ params["mlp/layers/1/kernel"] + params["mlp/layers/1/bias"])[:, 1:]
    actions = flowrl.load_policy(V1 / "policy.flowrl").act(obs)
    np.testing.assert_array_equal(actions, advantages.argmax(axis=1))
    assert set(actions) == {0, 1}


def test_the_built_in_networks_keep_their_arrays_paths_and_shapes():
    assert make_saved.network_shapes() == NETWORKS


def test_a_saved_league_is_still_shown(capsys):
    assert main(["league", str(V1 / "league"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["roles"] == {"main": "main", "main_exploiter": "main_exploiter"}


@pytest.mark.parametrize("plan", SETTINGS)
def test_a_plan_still_takes_all_the_settings_that_a_run_of_it_stored(plan):
    config = make_saved.config_class(plan)(**SETTINGS[plan])
    assert json.loads(json.dumps({name: getattr(config, name) for name in SETTINGS[plan]})) == SETTINGS[plan]


@pytest.mark.parametrize("file", sorted((V1 / "configs").iterdir()), ids=lambda file: file.name)
def test_a_config_file_still_gives_the_same_settings(file):
    plan, settings = read_settings(["--config", str(file)], "train", {"the run": RunOptions})
    assert RunOptions(stop_env_steps=settings.pop("stop_env_steps")).stop_env_steps == 1_000_000
    assert plan.make_config(settings) == flowrl_plans.DQNConfig(
        env_kwargs={"sutton_barto_reward": True},
        hidden_sizes=(8, 4),
        learning_rate=0.0003,
        capacity=1000,
        fragment_length=6,
        max_gradient_norm=5.0,
        double=False,
    )
