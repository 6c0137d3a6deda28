"""What an earlier flowrl stored still opens. Never remake a file in `saved`; add one for each new version.

`run-v1` is a `dqn` run with saved replay, made by the settings in its `config.json`. `policy-v1.flowrl` is its export.
"""

import json
import pathlib
import shutil

import numpy as np

import flowrl
from flowrl.cli.main import main
from flowrl.runs.checkpoints import find_checkpoint

SAVED = pathlib.Path(__file__).parent / "saved"


def test_a_version_1_run_resumes_whole_from_its_stored_config(tmp_path, caplog):
    run_dir = shutil.copytree(SAVED / "run-v1", tmp_path / "run")
    before = find_checkpoint(run_dir).load()
    assert main(["train", "--resume", "--run-dir", str(run_dir), "--stop-updates", "12", "--learning-rate", "0"]) == 0
    after = find_checkpoint(run_dir).load()
    assert not caplog.records
    assert (before["counters"]["updates"], after["counters"]["updates"]) == (10, 12)
    assert after["counters"]["env_steps"] - before["counters"]["env_steps"] <= 32  # There was no new warm-up.
    saved, resumed = (state["resources"]["learner"]["state"]["params"] for state in (before, after))
    assert all(np.array_equal(saved[path], resumed[path]) for path in saved)
    first = json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[0])
    assert first == json.loads((SAVED / "run-v1" / "metrics.jsonl").read_text().splitlines()[0])


def test_a_version_1_policy_acts_as_its_weights_say():
    learner = find_checkpoint(SAVED / "run-v1").load()["resources"]["learner"]["state"]
    params, scales = learner["params"], learner["scales"]
    obs = np.random.default_rng(0).normal(scale=0.2, size=(50, 4))
    inputs = np.clip((obs - scales["obs_mean"]) * scales["obs_scale"], -10, 10)
    hidden = np.maximum(inputs @ params["mlp/layers/0/kernel"] + params["mlp/layers/0/bias"], 0)
    advantages = (hidden @ params["mlp/layers/1/kernel"] + params["mlp/layers/1/bias"])[:, 1:]
    actions = flowrl.load_policy(SAVED / "policy-v1.flowrl").act(obs)
    np.testing.assert_array_equal(actions, advantages.argmax(axis=1))
    assert set(actions) == {0, 1}
